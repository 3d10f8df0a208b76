"""From a call to its result: the choice of a route, autograd, and in-place use."""
