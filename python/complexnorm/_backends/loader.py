"""Finds and loads the binaries: those installed, or else those in the JIT cache."""

import contextlib
import functools
import importlib.util
import os
import platform
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .._build import cuda_toolkit, jit, settings
from .._build.toolchain import BuildError, NoToolkitError, Torch
from .._core.torch_private import constant_when_compiled, is_repeat, under_mode

VERSION = "0.2.0"
TORCH = Torch.imported()
_PACKAGE = Path(__file__).parents[1]  # where an installation puts the binaries
_BUILD_COMMAND = "`python -m complexnorm build`"
_WITHOUT_FAST_PATH = (
    f"complexnorm has no fast path for torch {TORCH.version}. Results are the same without it, "
    "but each call takes longer, which matters for small layers."
)
NOT_ON_WINDOWS = (
    "complexnorm's kernels need Linux or WSL, so on Windows it runs slower plain PyTorch, with the "
    "same results. Set COMPLEXNORM_BACKEND=reference to silence this."
)

_lock = threading.RLock()
_binaries: dict[str, ModuleType | None] = {}
_covered_cards: dict[int, bool] = {}
scratch_limit: int | None = None  # the one that the CPU binary was last given

# Called once the CPU binary has declared the public ops.
on_ops_declared: list[Callable[[], None]] = []


def binary(name: str) -> ModuleType | None:
    """Return the kernels for a type of device, or the fast path, or None if there is none."""
    if name not in _binaries:
        with _lock:
            if name not in _binaries:
                _binaries[name] = _first_use(name)
    return _binaries[name]


# The functions of csrc/autograd/fast_path.cpp, once that is loaded. None hands a call back.
fast_path: Callable[..., tuple[Any, torch.Tensor] | None] = lambda *call: None  # noqa: E731
fast_mod_relu: Callable[..., Any] = fast_path

# For each of those, what runs the backward if C++ cannot. The modules in _dispatch fill this in.
python_backward: dict[str, Callable[..., list[torch.Tensor]]] = {}


@functools.cache
def load_fast_path(device: torch.device) -> ModuleType | None:
    """Let the fast path serve a device that has kernels. Build it first, if need be."""
    global fast_path, fast_mod_relu
    module, kernels = binary(TORCH.fast_path), binary(device.type)
    if module is not None and kernels is not None:
        module.use_python(
            is_repeat, under_mode, python_backward["normalize"], python_backward["mod_relu"]
        )
        module.serve(None if device.type == "cpu" else device.index, kernels.entry_points)
        fast_path, fast_mod_relu = module.normalize, module.mod_relu
    return module


@constant_when_compiled
def has_kernels(device: torch.device) -> bool:
    module = binary(device.type)
    if module is None or device.type != "cuda":
        return module is not None
    if device.index not in _covered_cards:
        _covered_cards[device.index] = _covers(module, device)
    return _covered_cards[device.index]


def _covers(module: ModuleType, card: torch.device) -> bool:
    """Whether the CUDA binary has code for `card`. Warns for the first card that it lacks."""
    if not torch.cuda.is_available():  # only a fake tensor can be there
        return True
    with torch.cuda.device(card):
        if module.covers_current_device():
            return True
    capability = ".".join(map(str, torch.cuda.get_device_capability(card)))
    problem = (
        f"complexnorm's CUDA kernels were built for {', '.join(module.architectures)}, which does "
        f"not cover the {torch.cuda.get_device_name(card)}"
    )
    cure = f"Reinstall with TORCH_CUDA_ARCH_LIST={capability} and --no-cache-dir."
    if settings.cuda_required():
        raise BuildError(f"{problem}, and COMPLEXNORM_CUDA=1 requires them. {cure}")
    if all(_covered_cards.values()):
        warnings.warn(f"{problem}, so it runs slower plain PyTorch. {cure}", stacklevel=2)
    return False


def already_built(name: str) -> ModuleType | None:
    """As `binary`, except that a missing one is neither built nor complained of."""
    with _lock:
        if name not in _binaries and _wanted(name):
            if name != "cpu" and already_built("cpu") is None:
                return None
            if module := _import_any(name):
                _binaries[name] = _attach(name, module)
        return _binaries.get(name)


def load_installed() -> None:
    """Load what needs no building, which is all that importing the package does."""
    TORCH.check()
    settings.check()
    already_built("cpu")
    with contextlib.suppress(ImportError):  # the CPU still works, and the first use on CUDA raises
        already_built("cuda")


def build(name: str) -> ModuleType | None:
    """Build and load a binary unless there is one that loads. None if the settings rule it out."""
    with _lock:
        with contextlib.suppress(ImportError):
            if module := already_built(name):
                return module
        if not _wanted(name):
            return None
        module = _import(name, jit.Target(name, TORCH).build())
        _binaries[name] = _attach(name, module)
        return module


def is_installed(module: ModuleType) -> bool:
    return Path(str(module.__file__)).parent == _PACKAGE


def _wanted(name: str) -> bool:
    if settings.without_kernels():
        return False
    if name == "cuda":  # ROCm calls its devices "cuda" too
        return settings.cuda_required() or not (settings.cuda_forbidden() or TORCH.cuda is None)
    return name == "cpu" or (name == TORCH.fast_path and not settings.without_fast_path())


def _first_use(name: str) -> ModuleType | None:
    if not _wanted(name):
        is_forced_on_user = settings.without_kernels() and not settings.reference_only()
        if is_forced_on_user and not _binaries:  # once, whichever device comes first
            warnings.warn(NOT_ON_WINDOWS, stacklevel=2)
        return None
    if name != "cpu" and binary("cpu") is None:  # it declares the ops
        return None
    if name == TORCH.fast_path:
        try:
            return build(name)
        except (BuildError, ImportError) as error:
            warnings.warn(f"{_WITHOUT_FAST_PATH} {error}", stacklevel=2)
            return None
    if module := already_built(name):
        return module
    cure = f"To get them, run {_BUILD_COMMAND}."
    if name == "cuda" and TORCH.cuda:
        cure += f" If you have no CUDA toolkit, first {cuda_toolkit.how_to_get(TORCH)}."
    if settings.jit_forced() or (settings.IN_CHECKOUT and _installed("cpu") is None):
        try:
            return build(name)
        except NoToolkitError as error:
            cure = str(error)
    missing = f"complexnorm has no {name.upper()} kernels"
    if name == "cuda" and settings.cuda_required():
        raise BuildError(f"{missing}, which COMPLEXNORM_CUDA=1 requires. {cure}")
    warnings.warn(f"{missing}, and runs slower plain PyTorch instead. {cure}", stacklevel=2)
    return None


def _installed(name: str) -> Path | None:
    files = (_PACKAGE / f"_{name}{suffix}" for suffix in EXTENSION_SUFFIXES)
    return next(filter(Path.is_file, files), None)


def _candidates(name: str) -> Iterator[Path]:
    if not settings.jit_forced() and (path := _installed(name)):
        yield path
    if settings.CSRC.is_dir() and (path := jit.Target(name, TORCH).finished()):
        yield path


def _import_any(name: str) -> ModuleType | None:
    """The first candidate that loads. If some exist but none loads, the first one's error."""
    errors = []
    for path in _candidates(name):
        try:
            return _import(name, path)
        except ImportError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return None


def _import(name: str, path: Path) -> ModuleType:
    name = f"complexnorm._{name}"
    if name in sys.modules:  # a second library that declared the same ops would crash the process
        return sys.modules[name]
    loader = ExtensionFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    try:
        module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    except ImportError as error:
        raise ImportError(
            f"complexnorm cannot load {path} under torch {TORCH.version}: {error}\n"
            f"Delete that file and run {_BUILD_COMMAND}, or reinstall complexnorm."
        ) from error
    sys.modules[name] = module
    return module


def _attach(name: str, module: ModuleType) -> ModuleType:
    if name in settings.DEVICE_TYPES:
        module.use_python(is_repeat)
    if name == "cpu":
        # This raises if the user's scratch limit is malformed, and loading is then tried again.
        # It therefore comes before the callbacks, which must not run twice.
        apply_scratch_limit(module)
        for callback in on_ops_declared:
            callback()
    elif name == "cuda":
        module.share_scratch_ledger(sys.modules["complexnorm._cpu"].scratch_ledger)
    return module


def apply_scratch_limit(cpu: ModuleType) -> None:
    global scratch_limit
    scratch_limit = settings.scratch_limit()
    cpu.set_scratch_limit(-1 if scratch_limit is None else min(scratch_limit, sys.maxsize))


def _renew_lock() -> None:
    """A thread that was building during a fork does not exist in the child."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def build_info() -> dict[str, Any]:
    """Return versions, the instruction set, the CUDA architectures and the binaries' source.

    Example:
        >>> cn.build_info()["version"] == cn.__version__
        True
    """
    cpu = binary("cpu")
    cuda = already_built("cuda")
    return {
        "version": VERSION,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "compiler": cpu.compiler if cpu else None,
        "cpu_isa": cpu.isa() if cpu else None,
        "cuda": cuda.architectures if cuda else None,
        "source": "installed" if cpu is None or is_installed(cpu) else "jit",
    }
