"""The command-line options that the examples share."""

import argparse
import tempfile
from pathlib import Path


def parse_with_run_options(parser: argparse.ArgumentParser, steps: int) -> argparse.Namespace:
    parser.add_argument("--steps", type=int, default=steps, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default="out", metavar="DIR", help="default: out/")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    # Find out now, and not after training, whether the results can be written.
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=arguments.out).close()
    except OSError as error:
        parser.error(f"--out: cannot write to the folder {arguments.out} ({error.strerror})")
    return arguments
