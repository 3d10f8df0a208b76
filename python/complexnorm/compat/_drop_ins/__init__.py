"""Layers that have another library's interface and state, and run on our kernels."""
