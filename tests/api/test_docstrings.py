"""Everything public has an example in its docstring, and the example is right."""

import doctest
import inspect

import pytest
import torch

import complexnorm as cn

PUBLIC = [
    value
    for module in (cn, cn.ops, cn.scratch, cn.compat)
    for value in map(vars(module).get, module.__all__)
    if not inspect.ismodule(value)
]


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_the_example_runs(public):
    names = {"cn": cn, "torch": torch, "nn": torch.nn}
    example = doctest.DocTestParser().get_doctest(public.__doc__, names, public.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 0
    assert failed == 0
