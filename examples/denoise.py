"""Trains a small complex U-Net to denoise speech, and tests it on audio that it has not heard.

python examples/denoise.py                        on a synthetic voice
python examples/denoise.py --data recordings/     on your own clean speech
python examples/denoise.py --norm group           with group norm in the place of batch norm
torchrun --nproc-per-node 2 examples/denoise.py   with statistics shared between processes
"""

import argparse
import math
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import trange

import complexnorm as cn
from audio import RATE, DataError, Wave, hold_out, read_recordings
from evaluation import report
from launch import Worker, join_workers
from options import parse_with_run_options
from synthesis import noise, utterances
from unet import NORMS, ComplexUNet

STEPS = 800
BATCH_SIZE = 8  # over all processes
CLIP_LENGTH = RATE
LEARNING_RATE = 1e-2
SNR_RANGE_DB = (-5, 10)
MAX_TEST_LENGTH = 10 * RATE


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--data", type=Path, metavar="DIR", help="audio files; the last by name is held out"
    )
    parser.add_argument("--norm", choices=NORMS, default="batch", help="default: %(default)s")
    return parse_with_run_options(parser, STEPS)


def draw_batch(speech: Wave, size: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Random clips of `speech`, clean and with fresh noise."""
    starts = rng.integers(len(speech), size=(size, 1))
    clean = speech.take(starts + np.arange(CLIP_LENGTH), mode="wrap")
    gains = 10 ** (-rng.uniform(*SNR_RANGE_DB, size=(size, 1)) / 20)
    noisy = clean + gains * [noise(rng, CLIP_LENGTH) for _ in range(size)]
    return torch.from_numpy(clean), torch.from_numpy(noisy).float()


def error_db(denoised: Tensor, noisy: Tensor, clean: Tensor) -> Tensor:
    """The error that is left, against the noise that went in."""
    ratio = (denoised - clean).square().mean(dim=1) / (noisy - clean).square().mean(dim=1)
    # The floor keeps silent clips, whose error can reach zero, from outweighing the others.
    return 10 * torch.log10(ratio + 1e-3).mean()


def train(model: nn.Module, speech: Wave, steps: int, worker: Worker) -> None:
    if worker.world_size > 1:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    # Every process draws the whole batch and keeps its share, so that together they take the
    # steps that one process would.
    rng = np.random.default_rng(1)
    batch_size = math.ceil(BATCH_SIZE / worker.world_size) * worker.world_size
    share = slice(worker.rank, None, worker.world_size)

    progress = trange(steps, desc="Training", unit="step", disable=not worker.leads)
    for _ in progress:
        clean, noisy = (x[share].to(worker.device) for x in draw_batch(speech, batch_size, rng))
        loss = error_db(model(noisy), noisy, clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(error=f"{loss.item():+5.1f} dB", refresh=False)


@torch.inference_mode()
def denoise(model: nn.Module, noisy: Wave, device: torch.device) -> Wave:
    model.eval()
    denoised: Tensor = model(torch.from_numpy(noisy)[None].to(device))
    return denoised[0].cpu().numpy()


def run(recordings: list[Wave], norm: str, steps: int, out: Path, worker: Worker) -> None:
    speech, held_out = hold_out(recordings)
    torch.manual_seed(0)
    model: nn.Module = ComplexUNet(NORMS[norm]).to(worker.device)
    if worker.world_size > 1:
        model = cn.convert_sync_batchnorm(model)

    if worker.leads:
        print(
            f"Training on {len(speech) / RATE:.1f} s of speech, holding out "
            f"{len(held_out) / RATE:.1f} s ({worker.world_size} x {worker.device.type})",
            flush=True,
        )
    train(model, speech, steps, worker)

    if worker.leads:
        clean = held_out[-MAX_TEST_LENGTH:]
        noisy = clean + clean.std() * noise(np.random.default_rng(2), len(clean))
        report(clean, noisy, denoise(model, noisy, worker.device), out)


def main() -> int:
    arguments = parse_arguments()
    with join_workers() as worker:

        def warn(message: str) -> None:
            if worker.leads:
                print(message, file=sys.stderr)

        try:
            recordings = read_recordings(arguments.data, warn) if arguments.data else utterances()
        except DataError as error:
            warn(f"error: {error}")
            return 1
        run(recordings, arguments.norm, arguments.steps, arguments.out, worker)
    return 0


if __name__ == "__main__":
    sys.exit(main())
