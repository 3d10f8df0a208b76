"""The copy of the package that is built for the check, and whether it is up to date."""

import hashlib
import os
import sys

from .jobs import ROOT

FOLDER = ROOT / "build/gpu/package"
_STAMP = FOLDER / "fingerprint"
BUILD = [sys.executable, "setup.py", "build", "-b", FOLDER.parent, "--build-lib", FOLDER]


def variables(machine):
    """For every process that builds or imports this copy."""
    chosen = {
        "PYTHONPATH": str(FOLDER),
        "TORCH_CUDA_ARCH_LIST": machine.architectures,
        # With this, a sanitizer's report names the source line. It changes no optimisation.
        "NVCC_APPEND_FLAGS": f"{os.environ.get('NVCC_APPEND_FLAGS', '')} -lineinfo",
        # The caller's own settings must not put other code in the place of these kernels.
        "COMPLEXNORM_BACKEND": "",
        "COMPLEXNORM_JIT": "",
    }
    # A rehearsal builds the CUDA kernels if it can, and does without them otherwise.
    return chosen if machine.rehearsal else {**chosen, "COMPLEXNORM_CUDA": "1"}


def fingerprint(machine):
    """Goes by content, since copying a checkout to a rented machine changes its files' times."""
    digest = hashlib.sha256(repr((sys.executable, machine, variables(machine))).encode())
    sources = [*ROOT.glob("csrc/**/*"), *ROOT.glob("python/**/*.py")]
    for path in sorted([ROOT / "setup.py", ROOT / "pyproject.toml", *sources]):
        if path.is_file():
            digest.update(bytes(path) + path.read_bytes())
    return digest.hexdigest()


def built_from():
    return _STAMP.read_text() if _STAMP.exists() else None


def record(fingerprint):
    """Note what has been built, or with None, that nothing has."""
    if fingerprint is None:
        _STAMP.unlink(missing_ok=True)
    else:
        _STAMP.write_text(fingerprint)
