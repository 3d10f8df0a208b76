"""Removing any barrier, or loosening any bound, makes the emulated tests fail."""

import filecmp
import os
import re
import shutil
import subprocess
import sys

import pytest

from . import emulation

CSRC = emulation.ROOT / "csrc"
FOLDER = emulation.ROOT / "build/mutant"

# File, code, what it becomes.
BARRIERS = [
    (path.name, code, mutated)
    for path in sorted(CSRC.glob("cuda/*"))
    for code, mutated in [("__syncthreads();", ""), ("__syncthreads_or(", "bool(")]
    if code in path.read_text()
]
BOUNDS = [
    ("planes.cuh", "end_ - start)", "end_ - start + 1)"),
    ("planes.cuh", "(begin_ - start,", "(begin_ - start - 1,"),
    ("planes.cuh", "row_ >= rows_", "row_ > rows_"),
    ("planes.cuh", "smaller(0, end_ - 1)", "0"),
    ("columns.cuh", "row < rows_", "row <= rows_"),
    ("columns.cuh", "end_ - start())", "end_ - start() + 1)"),
    ("columns.cuh", "(begin_ - start(),", "(begin_ - start() - 1,"),
    ("columns.cuh", "(0, rows_ - (", "(0, rows_ + 1 - ("),
    ("operand.cuh", "(address) % kVectorBytes", "(address) % 8"),
    ("operand.cuh", "row * view_.outer_stride", "row * unsigned(view_.outer_stride)"),
    ("finish.cu", "unit() < units", "unit() <= units"),
    ("finish.cu", "k < per_unit", "k <= per_unit"),
    ("gradient_terms.cu", "c < terms.wave.count", "c <= terms.wave.count"),
    ("rows.cu", "c.first > table.last", "c.first > table.last + 1"),
    ("rows.cuh", "tiling_.columns - start)", "tiling_.columns - start + 1)"),
    ("rows.cuh", "(-start,", "(-start - 1,"),
    ("rows_backward.cu", "column < columns", "column <= columns"),
    ("rows_backward.cu", "r < order.count()", "r <= order.count()"),
    ("all_channels.cu", "c < channels", "c <= channels"),
    ("shared_slope.cuh", "c < channels", "c <= channels"),
    ("moments.cuh", "if (first.is_accurate) return", "if (false) return"),
]
# Each occurrence is a mutant of its own, given by its offset in the file.
MUTANTS = [
    (name, match.start(), code, mutated)
    for name, code, mutated in BARRIERS + BOUNDS
    for match in re.finditer(re.escape(code), (CSRC / "cuda" / name).read_text())
]


def copy_if_changed(source, target):
    """Leaves the time of an unchanged file alone, so that only what must be is compiled again."""
    if not os.path.exists(target) or not filecmp.cmp(source, target, shallow=False):
        shutil.copyfile(source, target)


def run_tests_on_copy(mutate):
    csrc = FOLDER / "csrc"
    shutil.copytree(CSRC, csrc, dirs_exist_ok=True, copy_function=copy_if_changed)
    mutate(csrc / "cuda")
    emulation.build_package(FOLDER, csrc)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-xq",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "tests/cuda/test_paths.py",
    ]
    environment = {**os.environ, "PYTHONPATH": str(FOLDER)}
    return subprocess.run(
        command, cwd=emulation.ROOT, env=environment, capture_output=True, text=True
    )


def test_no_bound_or_barrier_escapes_mutation():
    assert {(name, code) for name, code, _ in BOUNDS} <= {(m[0], m[2]) for m in MUTANTS}
    barriers = sum(path.read_text().count("__syncthreads") for path in CSRC.glob("cuda/*"))
    assert barriers == sum("__sync" in code for _, _, code, _ in MUTANTS)


@pytest.mark.slow
def test_a_copy_without_mutation_passes():
    result = run_tests_on_copy(lambda folder: None)
    assert result.returncode == pytest.ExitCode.OK, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("name", "offset", "code", "mutated"), MUTANTS)
def test_mutant_is_caught(name, offset, code, mutated):
    def mutate(folder):
        text = (folder / name).read_text()
        (folder / name).write_text(text[:offset] + mutated + text[offset + len(code) :])

    result = run_tests_on_copy(mutate)
    assert result.returncode == pytest.ExitCode.TESTS_FAILED, result.stdout + result.stderr
    print(re.findall(r"^E .*", result.stdout, re.MULTILINE)[0])
