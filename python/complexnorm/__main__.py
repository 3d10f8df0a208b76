"""``python -m complexnorm``: say what was built, and check it on every device."""

import argparse
import sys

from . import _info, _self_check


def _main() -> int:
    argparse.ArgumentParser(prog="python -m complexnorm", description=__doc__).parse_args()
    for key, value in _info.build_info().items():
        print(f"{key}: {value}")
    return 0 if _self_check.run() else 1


if __name__ == "__main__":
    sys.exit(_main())
