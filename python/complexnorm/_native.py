"""Finds and loads the compiled kernels."""

import importlib
import importlib.util
import os
import threading
import warnings
from types import ModuleType

from . import _scratch, _traced
from ._torch_private import constant_when_compiled

_lock = threading.RLock()
_binaries: dict[str, ModuleType | None] = {}


def binary(device_type: str) -> ModuleType | None:
    """The loaded binary for a type of device, or None where the reference has to serve."""
    if device_type not in _binaries:
        with _lock:
            if device_type not in _binaries:
                _binaries[device_type] = _load(device_type)
    return _binaries[device_type]


@constant_when_compiled
def has_kernels(device_type: str) -> bool:
    return binary(device_type) is not None


def load_installed() -> None:
    """Load what needs no building."""
    if importlib.util.find_spec(f"{__package__}._cpu"):
        binary("cpu")


def _load(device_type: str) -> ModuleType | None:
    if device_type not in ("cpu", "cuda") or os.environ.get("COMPLEXNORM_BACKEND") == "reference":
        return None
    name = f"{__package__}._{device_type}"
    if importlib.util.find_spec(name) is None:
        warnings.warn(f"complexnorm has no {device_type} kernels; reinstall it", stacklevel=2)
        return None
    if device_type == "cpu":
        module = importlib.import_module(name)
        _traced.register()
        _scratch.attach(module)
        return module
    cpu = binary("cpu")  # it declares the ops
    if cpu is None:
        return None
    module = importlib.import_module(name)
    module.share_scratch_ledger(cpu.scratch_ledger)
    return module
