"""The layer in plain PyTorch.

This is the specification of the kernels, the fallback where there are none, and the route for
torch.func, forward AD, higher derivatives and ONNX. It keeps to the kernels' scheme: statistics and
algebra in float64, then centre, scale and multiply in at least float32.
"""
