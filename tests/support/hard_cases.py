"""Inputs that break naive implementations."""

import zlib

import numpy as np
import torch


def hard_cases(big=True):
    """Yield (name, complex64 tensor (N, C, L)). big=False skips the 256 MiB case.

    'bf16_*' and 'fp16_*' hold values exactly representable in that format.
    'nan' and 'inf' have one bad value, in channel 1.
    """
    shape = (8, 4, 512)

    def normal(name, shape=shape):
        rng = np.random.RandomState(zlib.crc32(name.encode()))  # frozen stream
        return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)

    def ordinary(name, shape=shape):
        z = normal(name, shape)
        return z.real + 0.2 + 1j * (0.4 * z.real + 0.8 * z.imag - 0.1)

    def case(name, z, dtype=None):
        x = torch.from_numpy(np.asarray(z).astype(np.complex64))
        if dtype is not None:
            x = torch.view_as_complex(torch.view_as_real(x).to(dtype).float())
        return name, x

    def line(name, std, noise):
        # Re has 16 significant bits and k has at most 3, so k*re is exact in float32.
        z = normal(name)
        re = np.round(z.real * std / (q := 2.0 ** (np.ceil(np.log2(std)) - 13))) * q
        k = np.array([1.0, -0.75, 3.0, 0.625])[None, :, None]
        return re + 1j * (k * re + noise * z.imag)

    def with_value(name, index, value):
        z = ordinary(name)
        z[index] = value
        return z

    yield case("ordinary", ordinary("ordinary"))
    for s in ("1e2", "1e4"):
        yield case("mean_" + s, ordinary("mean" + s) + float(s) * (1 - 0.7j))
    yield case("real_only", normal("real").real)
    for s in ("1", "1e3"):
        yield case("rank1_std" + s, line("r" + s, float(s), 0))
        yield case("rank1_noise_std" + s, line("rn" + s, float(s), 1e-3))  # absolute noise
    yield case("rank1_relnoise_std1e3", line("rr", 1e3, 1.0))
    yield case(
        "constant",
        np.ones(shape)
        * np.array([0.1 + 0.3j, 3.7 - 1.1j, -1234.567 + 0.01j, 1e6 / 3 - 1e5j / 7])[None, :, None],
    )
    yield case("zeros", np.zeros(shape))
    for s in ("1e-20", "1e10", "1e18"):
        yield case("scale_" + s, ordinary(s) * float(s))
    spikes = 1e6 * np.exp(1j * np.array([0.0, 0.6, 2.0, -1.0]))
    yield case("outlier", with_value("o", (3, slice(None), 77), spikes))
    yield case("first_outlier", with_value("fo", (0, slice(None), 0), spikes))
    yield case(
        "stft_like",
        normal("stft")
        * np.exp(2.5 * normal("mag").real)
        * np.array([30, 1, 1e-2, 1e-4])[None, :, None],
    )
    yield case("two_samples", ordinary("two", (2, 4, 1)))
    yield case("one_sample", ordinary("one", (1, 4, 1)))
    yield case("empty", np.zeros((0, 4, 512)))
    yield case("nan", with_value("nan", (2, 1, 5), np.nan))
    yield case("inf", with_value("inf", (2, 1, 5), np.inf))
    for tag, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        yield case(tag + "_ordinary", ordinary(tag), dtype)
        yield case(tag + "_std30", 30 * ordinary(tag), dtype)
        yield case(tag + "_rank1", line(tag, 1, 0), dtype)
    # The kernels sum 16-bit data in float32, which cannot serve these.
    for s in ("1e20", "1e30"):
        yield case("bf16_scale_" + s, ordinary("bf16" + s) * float(s), torch.bfloat16)
    z = normal("bf16_max")
    near_max = 3e38 * (np.tanh(z.real + 1) + 1j * np.tanh(z.imag - 1))
    yield case("bf16_near_max", near_max, torch.bfloat16)
    phases = np.exp(1j * np.array([0.3, 0.8, 2.0, -1.0]))[None, :, None]
    yield case("fp16_constant_phase_std100", 100 * normal("phase").real * phases, torch.float16)
    yield case("fp16_first_outlier", with_value("f16o", (0, slice(None), 0), 3e4), torch.float16)
    # One hard channel among ordinary ones, and correlations on either side of the kernels' limit.
    z = normal("mixed")
    noise = np.array([1.0, 0.3, 0.1, 0.0])[None, :, None]
    yield case("fp16_mixed", z.real + 1j * (z.real + noise * z.imag), torch.float16)
    # Beyond float32's range for squares, and for x - mean.
    yield case("scale_1e30", ordinary("1e30") * 1e30)
    z = normal("max")
    yield case("near_max", 3e38 * (np.tanh(z.real + 1) + 1j * np.tanh(z.imag - 1)))
    if big:
        yield case("n_2pow25", ordinary("big", (32, 1, 2**20)))
