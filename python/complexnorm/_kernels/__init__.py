"""The compiled kernels: loading them, calling them, and the torch ops that stand for them."""
