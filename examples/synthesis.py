"""Made-up sound: a voice that babbles vowels, and noise to bury it in."""

import numpy as np
from scipy import signal

from audio import RATE, Wave, unit_power

# Rough centres, in Hz, of the first three formants of five vowels.
VOWELS = np.array(
    [[750, 1200, 2600], [500, 1900, 2600], [300, 2300, 3000], [500, 900, 2500], [320, 800, 2300]]
)
FORMANT_BANDWIDTH = 120


def syllable(rng: np.random.Generator, pitch: float) -> Wave:
    """A buzz of gliding pitch through the resonances of one vowel, then a pause."""
    length = int(RATE * rng.uniform(0.12, 0.4))
    start, end = pitch * rng.uniform(0.85, 1.15, size=2)
    glide = np.geomspace(start, end, length)
    phase = 2 * np.pi * np.cumsum(glide) / RATE
    harmonics = np.arange(1, int(RATE / 2 / glide.max()) + 1)
    buzz = np.sin(np.outer(phase, harmonics)) @ (1 / harmonics)

    formants = rng.choice(VOWELS) * rng.uniform(0.9, 1.1, size=3)
    voiced = 0.1 * buzz
    for formant in formants:
        voiced += signal.lfilter(*signal.iirpeak(formant, formant / FORMANT_BANDWIDTH, RATE), buzz)
    voiced *= signal.windows.tukey(length, 0.6) * rng.uniform(0.4, 1)
    return np.pad(voiced, (0, int(RATE * rng.exponential(0.06)))).astype(np.float32)


def utterances(count: int = 40, syllables: int = 12) -> list[Wave]:
    """A few seconds each of `count` voices, at unit power, and the same on every call."""
    rng = np.random.default_rng(0)
    return [
        unit_power(np.concatenate([syllable(rng, pitch) for _ in range(syllables)]))
        for pitch in rng.uniform(90, 250, size=count)
    ]


def noise(rng: np.random.Generator, length: int) -> Wave:
    """Noise of unit power, coloured between white and pink, that swells and fades."""
    frequencies = np.fft.rfftfreq(length, 1 / RATE)
    colour = np.maximum(frequencies, 50) ** -rng.uniform(0, 0.5)
    steady = np.fft.irfft(np.fft.rfft(rng.standard_normal(length)) * colour, length)
    cycles = rng.uniform(0.2, 2) * np.arange(length) / RATE + rng.uniform()
    return unit_power(steady * (1 + 0.4 * np.sin(2 * np.pi * cycles)))
