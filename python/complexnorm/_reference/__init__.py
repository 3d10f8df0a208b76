"""The layers in plain PyTorch.

This is the specification of the kernels, and the backend where there are none. It keeps to their
scheme: statistics and algebra in float64, then centre, scale and multiply in at least float32.
`layer.py` states the maths, and the other files hold its terms.
"""
