"""Builds the binaries, for pip (`install`) and at first use (`jit`).

setup.py imports this before it has found torch, so no module here imports torch when it loads.
"""
