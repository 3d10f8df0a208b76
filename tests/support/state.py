"""Compares a module's state with an earlier one."""

import torch


def snapshot(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def assert_state_equal(module, expected):
    torch.testing.assert_close(snapshot(module), expected, rtol=0, atol=0)
