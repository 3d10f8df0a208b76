"""Scores a denoised recording, and writes it out to be heard and seen."""

from pathlib import Path

import numpy as np
import soundfile
import torch
from matplotlib.figure import Figure

from audio import RATE, Wave
from unet import stft

RANGE_DB = 70


def si_sdr(estimate: Wave, clean: Wave) -> float:
    """Scale-invariant signal-to-distortion ratio in dB: what is along `clean` over what is not."""
    target = clean * (estimate @ clean) / (clean @ clean)
    return float(20 * np.log10(np.linalg.norm(target) / np.linalg.norm(estimate - target)))


def draw_spectrograms(waves: dict[str, Wave], path: Path) -> None:
    """One titled panel per wave, on a shared colour scale."""
    magnitudes = stft(torch.from_numpy(np.stack(list(waves.values())))).abs()
    levels = 20 * torch.log10(magnitudes / magnitudes.max()).clamp(min=-RANGE_DB / 20)

    figure = Figure(figsize=(10, 8), layout="constrained")
    panels = figure.subplots(len(waves), sharex=True)
    for panel, (title, wave), level in zip(panels, waves.items(), levels.numpy(), strict=True):
        image = panel.imshow(
            level,
            origin="lower",
            aspect="auto",
            extent=(0, len(wave) / RATE, 0, RATE / 2000),
            cmap="magma",
            vmin=-RANGE_DB,
            vmax=0,
        )
        panel.set(title=title, ylabel="Frequency (kHz)")
    panels[-1].set(xlabel="Time (s)")
    figure.colorbar(image, ax=panels, label="Level (dB below peak)", aspect=40)
    figure.savefig(path, dpi=120)


def report(clean: Wave, noisy: Wave, denoised: Wave, out: Path) -> None:
    # Rounded here, so that the printed figures add up and none reads "-0.0".
    before, after = (round(10 * si_sdr(wave, clean)) / 10 for wave in (noisy, denoised))
    print(f"SI-SDR on held-out audio: {before:.1f} dB before, {after:.1f} dB after", end=" ")
    print(f"({after - before:+.1f} dB)")

    panels = {
        "Clean": clean,
        f"Noisy: SI-SDR {before:.1f} dB": noisy,
        f"Denoised: SI-SDR {after:.1f} dB": denoised,
    }
    draw_spectrograms(panels, out / "spectrograms.png")
    # One gain for both files, so that the voice is equally loud in each and neither clips.
    gain = 0.9 / np.abs([noisy, denoised]).max()
    soundfile.write(out / "noisy.wav", gain * noisy, RATE)
    soundfile.write(out / "denoised.wav", gain * denoised, RATE)
    print(f"Wrote spectrograms.png, noisy.wav and denoised.wav to {out}")
