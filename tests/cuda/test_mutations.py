"""Removing any barrier, or loosening any bound, makes the emulated tests fail.

A build takes minutes, so one build holds all the mutants, and a variable chooses among them.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest

from . import emulation

CSRC = emulation.ROOT / "csrc"
VOTE = "order.reports() && !first.is_accurate"

# File, expression, what it becomes.
BARRIERS = [(path.name, "__syncthreads()", "false") for path in sorted(CSRC.glob("cuda/*"))]
BARRIERS += [("moments.cuh", f"__syncthreads_or({VOTE})", VOTE)]
BARRIERS += [("rows_forward.cu", "__syncthreads_or(fails)", "fails")]
BOUNDS = [
    ("planes.cuh", "end_ - start", "end_ - start + 1"),
    ("planes.cuh", "begin_ - start", "begin_ - start - 1"),
    ("planes.cuh", "row_ >= rows_", "row_ > rows_"),
    ("planes.cuh", "end_ - 1", "end_"),
    ("columns.cuh", "int64_t{rows_} * at", "int64_t{rows_} * 256"),
    ("columns.cuh", "row < rows_", "row <= rows_"),
    ("columns.cuh", "end_ - start()", "end_ - start() + 1"),
    ("columns.cuh", "begin_ - start()", "begin_ - start() - 1"),
    ("columns.cuh", "rows_ - (row - row_in_square())", "rows_ + 1 - (row - row_in_square())"),
    (
        "operand.cuh",
        "reinterpret_cast<uintptr_t>(address) % kVectorBytes",
        "uintptr_t(address) % 8",
    ),
    ("operand.cuh", "row * view_.outer_stride", "row * unsigned(view_.outer_stride)"),
    ("planes.cuh", "end_ / (F::kPack * kThreads)", "end_ / (F::kPack * kThreads) + 4"),
    ("planes.cuh", "uint64_t{rows_} * packs()", "uint64_t{rows_ + 1} * packs()"),
    ("columns.cuh", "end_ - begin_ == width()", "true"),
    ("reader.cuh", "inputs[k].is_aligned()", "true"),
    ("partial_sums.cuh", "unit() < units", "unit() <= units"),
    ("partial_sums.cuh", "k < count", "k <= count"),
    ("finish.cu", "c < terms.wave.count", "c <= terms.wave.count"),
    ("parameter_table.cuh", "index < count", "index <= count"),
    ("parameter_table.cuh", "first + index < channels", "first + index <= channels"),
    ("rows.cu", "c < channels", "c <= channels"),
    ("rows.cuh", "length_ - start", "length_ - start + 1"),
    ("rows.cuh", "-start", "-start - 1"),
    ("rows.cuh", "own_slot() >= count_", "own_slot() > count_"),
    ("rows.cuh", "int(threadIdx.x) < count_", "int(threadIdx.x) <= count_"),
    ("rows.cuh", "start < length_", "start <= length_"),
    ("rows.cuh", "clamp(place.start + i, 0, last)", "place.start + i"),
    ("row_tiling.cu", "std::all_of(views.begin(), views.end(), is_aligned)", "true"),
    (
        "rows_forward.cu",
        "!is_accurate_in_float32(quick.offsets, quick.moments, F::kIs16Bit)",
        "false",
    ),
    ("rows_parameters.cu", "entry < slice.rows()", "entry <= slice.rows()"),
    ("rows_parameters.cu", "group < shape.groups", "group <= shape.groups"),
    ("rows_parameters.cu", "contains(place.owned, i)", "true"),
    ("all_channels.cu", "c < channels", "c <= channels"),
    ("shared_slope.cuh", "c < channels", "c <= channels"),
    ("moments.cuh", "(first.is_accurate)", "false"),
]
# Each occurrence is a mutant of its own, given by its offset in the file.
MUTANTS = sorted(
    (name, match.start(), code, mutated)
    for name, code, mutated in BARRIERS + BOUNDS
    for match in re.finditer(re.escape(code), (CSRC / "cuda" / name).read_text())
)
NO_MUTANT = -1


@pytest.fixture(scope="module")
def run_tests_on(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mutants")
    csrc = shutil.copytree(CSRC, folder / "csrc")
    # From the last to the first, so that the offsets stay true.
    for number, (name, offset, code, mutated) in reversed(list(enumerate(MUTANTS))):
        path = csrc / "cuda" / name
        text = path.read_text()
        choice = f"(emulator::chosen_mutant() == {number} ? {mutated} : {code})"
        path.write_text(text[:offset] + choice + text[offset + len(code) :])
    emulation.build_package(folder, csrc)

    def run(number):
        # The test that caught one mutant often catches its neighbour, so it goes first.
        options = ["-xq", "--tb=short", "--failed-first", "-o", f"cache_dir={folder / 'cache'}"]
        return subprocess.run(
            [sys.executable, "-m", "pytest", *options, "tests/cuda/test_paths.py"],
            cwd=emulation.ROOT,
            env={**os.environ, "PYTHONPATH": str(folder), "MUTANT": str(number)},
            capture_output=True,
            text=True,
        )

    return run


def test_no_bound_or_barrier_escapes_mutation():
    assert {(name, code) for name, code, _ in BOUNDS} <= {(m[0], m[2]) for m in MUTANTS}
    barriers = sum(path.read_text().count("__syncthreads") for path in CSRC.glob("cuda/*"))
    assert barriers == sum("__sync" in code for _, _, code, _ in MUTANTS)


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_the_build_passes_without_a_mutant(run_tests_on):
    result = run_tests_on(NO_MUTANT)
    assert result.returncode == pytest.ExitCode.OK, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("mutant", MUTANTS, ids=str)
def test_mutant_is_caught(mutant, run_tests_on):
    result = run_tests_on(MUTANTS.index(mutant))
    assert result.returncode == pytest.ExitCode.TESTS_FAILED, result.stdout + result.stderr
    print(re.findall(r"^E .*", result.stdout, re.MULTILINE)[0])
