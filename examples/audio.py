"""Reads a user's recordings as mono waves of one rate and loudness, and holds some out."""

import stat
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray
from scipy import signal

Wave = NDArray[np.float32]

RATE = 16_000
# Raw audio has no header to give its rate.
FORMATS = {*map(str.lower, soundfile.available_formats()), "aif", "aifc", "oga", "opus", "sph"} - {
    "raw"
}
MIN_SECONDS = 0.5
MAX_SECONDS = 1800  # everything is held in memory, and a short run hears little more
LONGEST_HEADER = 4096  # bytes
SILENCE = 1e-6  # of full scale, and below one step of 16-bit audio


class DataError(Exception):
    """Recordings cannot be used. The message is written for the user."""


def unit_power(samples: NDArray[np.floating]) -> Wave:
    centred = samples - samples.mean()
    return np.asarray(centred / centred.std(), dtype=np.float32)


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """The files below `folder`. Links are followed, but no folder is read twice."""
    if folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    # Hidden files include the "._take.wav" metadata that macOS leaves beside recordings.
    for path in sorted(folder.glob("[!.]*")):
        yield from _walk(path, visited) if path.is_dir() else [path]


def find_recordings(root: Path, warn: Callable[[str], None]) -> list[Path]:
    """The file `root`, or the recordings at any depth below it, in order of name."""
    try:
        found = sorted(_walk(root, set())) if stat.S_ISDIR(root.stat().st_mode) else [root]
    except OSError as error:
        raise DataError(f"{error.filename}: {error.strerror}") from error
    paths = [path for path in found if path.suffix[1:].lower() in FORMATS]
    if others := {path.suffix or path.name for path in set(found) - set(paths)}:
        warn(f"{root}: skipped formats that soundfile does not read: {', '.join(sorted(others))}")
    if not paths:
        raise DataError(f"{root}: found no recordings, such as .wav, .flac or .mp3 files")
    return paths


def read_recording(path: Path, warn: Callable[[str], None]) -> Wave:
    """One file's loudest channel at RATE and unit power, less any digital silence at its ends."""
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            rate = file.samplerate
            frames = file.read(MAX_SECONDS * rate, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise DataError(f"{path}: cannot be read as audio ({error.error_string})") from error
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror})") from error

    if len(frames) == 0 and path.stat().st_size > LONGEST_HEADER:
        raise DataError(f"{path}: its header states no length, as after a pipe. Save it again.")
    if len(frames) * RATE < 2 * rate:
        raise DataError(f"{path}: is empty")
    if (broken := ~np.isfinite(frames)).any():
        warn(f"{path}: replaced {broken.sum()} non-finite samples with zero")
        frames[broken] = 0

    # An average of the channels would cancel a microphone that is wired in reverse.
    loudest = max(frames.T, key=lambda channel: channel.std(dtype=np.float64))
    samples = np.trim_zeros(loudest).astype(np.float64)
    if samples.size:
        samples = signal.resample_poly(samples - samples.mean(), RATE, rate)
    if not samples.size or samples.std() < SILENCE:
        raise DataError(f"{path}: is silent")
    return unit_power(samples)


def read_recordings(root: Path, warn: Callable[[str], None]) -> list[Wave]:
    """Every usable recording below `root`. Each of the others is named to `warn`, and skipped."""
    waves = []
    seconds = 0.0
    for path in find_recordings(root, warn):
        try:
            waves.append(read_recording(path, warn))
        except DataError as error:
            warn(f"skipped {error}")
            continue
        seconds += len(waves[-1]) / RATE
        if seconds >= MAX_SECONDS:
            warn(f"{root}: using only the first {seconds / 60:.0f} minutes")
            break
    if seconds < MIN_SECONDS:
        raise DataError(f"{root}: need at least {MIN_SECONDS} s of sound, found {seconds:.2f} s")
    return waves


def hold_out(waves: list[Wave]) -> tuple[Wave, Wave]:
    """Joins the waves, and cuts them into a part to train on and a part to test on.

    The cut falls between recordings, as late as leaves the test a second of sound. Where that
    would leave training less than half, as with a single recording, the test gets the last fifth.
    """
    joined = np.concatenate(waves)
    ends = np.cumsum([len(wave) for wave in waves])
    cuts = [end for end in ends if len(joined) / 2 <= end <= len(joined) - RATE]
    cut = max(cuts, default=len(joined) * 4 // 5)
    return joined[:cut], joined[cut:]
