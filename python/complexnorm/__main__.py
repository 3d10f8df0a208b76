"""Say what was built and check it on every device, or build what is missing."""

import argparse
import sys

import torch

from . import _info, _native, _self_check
from ._build import settings
from ._build.toolchain import BuildError, NoToolkitError


def _check() -> bool:
    if torch.cuda.is_available():
        _native.binary("cuda")  # under JIT, so that the report shows what the check will run
    for key, value in _info.build_info().items():
        print(f"{key}: {value}")
    return _self_check.run()


def _build() -> bool:
    for device_type in ("cpu", "cuda"):
        try:
            module = _native.build(device_type)
        except NoToolkitError as error:
            # Many machines have a CUDA build of torch and no use for it.
            if settings.cuda_required() or torch.cuda.is_available():
                raise
            print(f"{device_type}: not built. {error}")
        else:
            print(f"{device_type}: {module.__file__ if module else 'not needed'}")
    return True


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m complexnorm", description=__doc__)
    parser.add_argument(
        "command", nargs="?", choices=["build"], help="build missing binaries into the JIT cache"
    )
    command = _build if parser.parse_args().command else _check
    try:
        return 0 if command() else 1
    except (BuildError, ImportError, ValueError) as error:
        print(error, file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(_main())
