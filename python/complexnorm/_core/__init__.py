"""What every other folder builds on: the call, its checks, and the ties to torch."""
