"""`convert`: recognises other libraries' layers, proves a drop-in equal, and swaps it in."""
