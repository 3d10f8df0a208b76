"""Say what was built and check it on every device, or build what is missing."""

import argparse
import sys

import torch

from ._build import variables
from ._build.toolchain import BuildError, NoToolkitError
from ._kernels import info, loader
from ._tools import self_check


def _check() -> bool:
    if torch.cuda.is_available():
        loader.binary("cuda")  # under JIT, so that the report shows what the check will run
    for key, value in info.build_info().items():
        print(f"{key}: {value}")
    unit = loader.binary(loader.TORCH.unit)
    print("autograd unit:", unit and ("installed" if loader.is_installed(unit) else "jit"))
    return self_check.run()


def _build() -> bool:
    if variables.without_kernels() and not variables.reference_only():
        raise BuildError(loader.NOT_ON_WINDOWS)
    for title, name in (("cpu", "cpu"), ("autograd unit", loader.TORCH.unit), ("cuda", "cuda")):
        try:
            module = loader.build(name)
        except NoToolkitError as error:
            # Many machines have a CUDA build of torch and no use for it.
            if variables.cuda_required() or torch.cuda.is_available():
                raise
            print(f"{title}: not built. {error}")
        else:
            print(f"{title}: {module.__file__ if module else 'not needed'}")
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
