"""What other libraries' layers compute, store and are called with. It is data, and runs nothing."""
