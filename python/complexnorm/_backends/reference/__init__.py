"""The layers in plain PyTorch.

It serves where there are no kernels, or where the arithmetic must be seen. It keeps to the kernels'
scheme: statistics and algebra in float64, then centre, scale and multiply in at least float32.
`layer.py` states the maths, and the other files hold its terms.
"""
