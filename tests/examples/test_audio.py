"""The demo reads recordings as people have them, and names those that it cannot use."""

import numpy as np
import pytest
import soundfile

import audio
from audio import RATE, DataError, hold_out, read_recordings


def tone(hertz=440, seconds=1.0, rate=RATE):
    """Of unit power over whole cycles, and not zero at either end."""
    return np.sqrt(2) * np.cos(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def write(path, samples, rate=RATE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, 0.5 * samples, rate, **options)


def read(root):
    warnings = []
    return read_recordings(root, warnings.append), warnings


def assert_holds(root, *expected, atol=1e-4):
    """By default, to within a few steps of 16-bit audio."""
    waves, warnings = read(root)
    assert warnings == []
    for wave, truth in zip(waves, expected, strict=True):
        assert wave.dtype == np.float32
        np.testing.assert_allclose(wave, truth, atol=atol)


@pytest.mark.parametrize("rate", [8000, 11025, 22050, 44100, 48000, 96000])
def test_any_rate_keeps_pitch_and_duration(tmp_path, rate):
    write(tmp_path / "a.wav", tone(rate=rate), rate)
    (wave,), _ = read(tmp_path)
    # The resampling filter rings at the ends, and has a little ripple.
    np.testing.assert_allclose(wave[50:-50], tone()[50:-50], atol=5e-3)


def test_sound_too_high_for_the_rate_does_not_alias(tmp_path):
    write(tmp_path / "a.wav", (tone(rate=48000) + tone(12000, rate=48000)) / 2, 48000)
    (wave,), _ = read(tmp_path)
    np.testing.assert_allclose(wave[50:-50], tone()[50:-50], atol=5e-3)


@pytest.mark.parametrize(
    ("name", "subtype", "atol"),
    [
        ("a.wav", "PCM_U8", 2e-2),
        ("a.WAV", "PCM_24", 1e-6),
        ("a.Wav", "DOUBLE", 1e-6),
        ("a.flac", "PCM_16", 1e-4),
        ("día 1/[take] 2.b.FLAC", "PCM_24", 1e-6),
    ],
)
def test_any_encoding_and_name_is_read(tmp_path, name, subtype, atol):
    write(tmp_path / name, tone(), subtype=subtype)
    assert_holds(tmp_path, tone(), atol=atol)


@pytest.mark.parametrize("gains", [(1, 1), (0, 1), (1, -1), (0, 0.1, 1, 0, 0, 0)])
def test_several_channels_give_the_voice(tmp_path, gains):
    write(tmp_path / "a.wav", np.outer(tone(), gains))
    assert_holds(tmp_path, tone())


@pytest.mark.parametrize(("gain", "offset"), [(1e-4, 0), (1e30, 0), (0.1, 1)])
def test_level_and_offset_are_removed(tmp_path, gain, offset):
    write(tmp_path / "a.wav", gain * tone() + offset, subtype="FLOAT")
    assert_holds(tmp_path, tone())


def test_silent_ends_are_trimmed(tmp_path):
    write(tmp_path / "a.wav", np.pad(tone(), 5 * RATE))
    assert_holds(tmp_path, tone())


def test_folders_are_read_in_order_of_name_without_hidden_files(tmp_path):
    write(tmp_path / "b.wav" / "deep" / "short.wav", tone(300, seconds=0.01))
    write(tmp_path / "a.flac", tone(200))
    (tmp_path / "._a.flac").write_text("metadata from macOS")
    assert_holds(tmp_path, tone(200), tone(300, seconds=0.01))


def test_a_file_may_be_given_in_place_of_a_folder(tmp_path):
    write(tmp_path / "a.wav", tone())
    assert_holds(tmp_path / "a.wav", tone())


def test_non_finite_samples_become_zero_with_a_warning(tmp_path):
    samples = tone()
    samples[[10, 20, 30]] = np.nan, np.inf, -np.inf
    write(tmp_path / "a.wav", samples, subtype="FLOAT")
    (wave,), warnings = read(tmp_path)
    samples[[10, 20, 30]] = 0
    np.testing.assert_allclose(wave, (samples - samples.mean()) / samples.std(), atol=1e-6)
    assert warnings == [f"{tmp_path / 'a.wav'}: replaced 3 non-finite samples with zero"]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: path.write_text("not audio"), "cannot be read as audio"),
        (lambda path: path.touch(), "cannot be read as audio"),
        (lambda path: path.symlink_to("gone.wav"), "cannot be read (No such file"),
        (lambda path: write(path, np.zeros(0)), "is empty"),
        (lambda path: write(path, np.zeros(RATE)), "is silent"),
        (lambda path: write(path, np.ones((44100, 2)), 44100), "is silent"),
    ],
    ids=["text", "no bytes", "broken link", "no samples", "zeros", "constant"],
)
def test_an_unusable_file_is_named_and_the_rest_are_read(tmp_path, make, reason):
    make(tmp_path / "bad.wav")
    write(tmp_path / "good.wav", tone())
    (wave,), (warning,) = read(tmp_path)
    np.testing.assert_allclose(wave, tone(), atol=1e-4)
    assert warning.startswith(f"skipped {tmp_path / 'bad.wav'}: {reason}")


@pytest.mark.parametrize("suffix", ["mp3", "ogg", "aiff"])
def test_what_soundfile_reads_is_read_and_the_rest_is_named(suffix, tmp_path):
    write(tmp_path / f"a.{suffix}", 0.5 * tone())
    (tmp_path / "b.m4a").write_bytes(b"ftypM4A ")
    (wave,), (warning,) = read(tmp_path)
    assert len(wave) == pytest.approx(len(tone()), rel=0.1)
    assert warning.endswith("does not read: .m4a")


def test_a_header_without_a_length_is_read_past_or_named(tmp_path):
    for name, length in (("a.wav", b"\xff" * 4), ("b.wav", bytes(4))):
        write(path := tmp_path / name, tone())
        head, _, rest = path.read_bytes().partition(b"data")
        path.write_bytes(head + b"data" + length + rest[4:])
    (wave,), (warning,) = read(tmp_path)
    np.testing.assert_allclose(wave, tone(), atol=1e-4)
    assert "b.wav: its header states no length" in warning


def test_a_folder_without_enough_sound_is_refused(tmp_path):
    with pytest.raises(DataError, match="missing: No such file or directory"):
        read(tmp_path / "missing")
    with pytest.raises(DataError, match=r"found no recordings"):
        read(tmp_path)
    write(tmp_path / "a.raw", tone(), subtype="PCM_16")
    with pytest.raises(DataError, match=r"a\.raw: found no"):
        read(tmp_path / "a.raw")
    write(tmp_path / "a.wav", tone(seconds=0.1))
    with pytest.raises(DataError, match=r"at least 0\.5 s of sound, found 0\.10 s"):
        read(tmp_path)


def test_a_large_corpus_is_read_only_in_part(tmp_path, monkeypatch):
    monkeypatch.setattr(audio, "MAX_SECONDS", 2)
    for name in "abc":
        write(tmp_path / f"{name}.wav", tone())
    waves, (warning,) = read(tmp_path)
    assert len(waves) == 2
    assert "using only the first" in warning


@pytest.mark.parametrize(
    ("seconds", "held_out"),
    [([4, 3, 2], 2), ([4, 2, 0.25], 2.25), ([5], 1), ([1, 9], 2), ([0.25] * 5, 0.25)],
)
def test_held_out_audio_is_never_trained_on(seconds, held_out):
    ends = (np.cumsum(seconds) * RATE).astype(int)
    samples = np.arange(ends[-1])
    train, test = hold_out(np.split(samples, ends[:-1]))
    assert len(test) == held_out * RATE
    np.testing.assert_array_equal(np.concatenate([train, test]), samples)


def test_linked_folders_are_read_once_and_hidden_ones_not_at_all(tmp_path):
    write(tmp_path / "data/a.wav", tone(440))
    write(tmp_path / "elsewhere/b.wav", tone(880))
    write(tmp_path / "data/.trash/c.wav", tone(220))
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    assert_holds(tmp_path / "data", tone(440), tone(880))
