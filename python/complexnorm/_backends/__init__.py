"""What computes: the compiled kernels, and the reference in plain PyTorch."""
