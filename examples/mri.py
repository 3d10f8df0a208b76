"""Removes undersampling artefacts from one MRI slice with a small complex network.

python examples/mri.py                     on a simulated phantom
python examples/mri.py --data slice.npz    on your own k-space, of shape (coils, rows, columns)
python examples/mri.py --data volume.h5    on the middle one of (slices, coils, rows, columns)

It needs no other scan: the network learns to predict some of the measured samples from the rest.
"""

import argparse
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

import complexnorm as cn
from kspace import Scan, combined, phantom, read, split, to_images, to_kspace
from options import parse_with_run_options
from scan_files import DataError

STEPS = 200
LEARNING_RATE = 5e-3
WIDTH = 12
ROUNDS = 8
HIDDEN_FROM_INPUT = 0.3  # the share of the seen samples that a training step must predict


class Reconstruction(nn.Module):
    """In each round the network cleans the image, and a gradient step fits it to the samples."""

    sensitivities: Tensor

    def __init__(self, scan: Scan) -> None:
        super().__init__()
        blurred = to_images(scan.kspace * scan.centre)
        self.register_buffer("sensitivities", blurred / blurred.norm(dim=0).clamp(min=1e-6))

        def convolution(inputs: int, outputs: int) -> cn.ComplexConv2d:
            return cn.ComplexConv2d(inputs, outputs, 3, padding=1, bias=False)

        def norm() -> nn.Module:
            # A batch of one image has no batch statistics to speak of.
            return cn.ComplexInstanceNorm2d(WIDTH, affine=True, activation=nn.LeakyReLU(0.1))

        last = convolution(WIDTH, 1)
        nn.init.zeros_(last.weight)  # so the untrained model is a plain fit to the samples
        self.network = nn.Sequential(
            convolution(1, WIDTH), norm(), convolution(WIDTH, WIDTH), norm(), last
        )

    def forward(self, kspace: Tensor, given: Tensor) -> Tensor:
        """All of k-space, from the samples where `given` is true."""
        image = self._fit(torch.zeros_like(kspace[0]), kspace, given)
        for _ in range(ROUNDS):
            image = self._fit(image + 0.02 * self.network(image[None])[0], kspace, given)
        return torch.where(given, kspace, to_kspace(self.sensitivities * image))

    def _fit(self, image: Tensor, kspace: Tensor, given: Tensor) -> Tensor:
        error = given * (kspace - to_kspace(self.sensitivities * image))
        return image + (self.sensitivities.conj() * to_images(error)).sum(0)


def train(model: nn.Module, scan: Scan, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    outer = scan.seen & ~scan.centre
    progress = trange(steps, desc="Training", unit="step")
    for _ in progress:
        hidden = outer & (torch.rand(outer.shape) < HIDDEN_FROM_INPUT)
        predicted, target = model(scan.kspace, scan.seen & ~hidden), scan.kspace
        loss = (predicted - target)[:, hidden].abs().sum() / target[:, hidden].abs().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(error=f"{loss.item():.3f}", refresh=False)


def psnr(kspace: Tensor, scan: Scan) -> float:
    """Against the image's peak of 1.

    An error has the same power in k-space as in the image, so where all other samples are held out
    this is about the image's PSNR. In an undersampled scan they are strong ones, and it is lower.
    """
    error = (kspace - scan.kspace)[:, scan.held_out]
    return float(-10 * error.abs().square().sum(0).mean().log10())


def draw(panels: dict[str, Tensor], path: Path) -> None:
    figure = Figure(figsize=(4 * len(panels), 4.8), layout="constrained")
    for axes, (title, kspace) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(combined(kspace), cmap="gray", vmin=0, vmax=0.9)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=120)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--data",
        type=Path,
        metavar="FILE",
        help=".npy, .npz, .h5 or .mat, with zeros for missing samples",
    )
    parser.add_argument(
        "--slice", type=int, help="along a volume's first axis (default: the middle one)"
    )
    arguments = parse_with_run_options(parser, STEPS)
    if arguments.slice is not None and not arguments.data:
        parser.error("--slice needs --data")
    torch.manual_seed(0)
    try:
        scan = split(read(arguments.data, arguments.slice) if arguments.data else phantom())
    except DataError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    kind = "full" if scan.is_full else "partial"
    print(f"A {kind} scan, with (coils, rows, columns) = {tuple(scan.kspace.shape)}")
    seen, held_out = (f"{mask.float().mean():.1%}" for mask in (scan.seen, scan.held_out))
    print(f"Reconstructing from {seen} of k-space, and scoring on another {held_out}", flush=True)

    model = Reconstruction(scan)
    results = {"Zero-filled": scan.kspace * scan.seen}
    results["Before training"] = model(scan.kspace, scan.seen).detach()
    train(model, scan, arguments.steps)
    results["After training"] = model(scan.kspace, scan.seen).detach()

    scores = {title: f"{psnr(kspace, scan):.1f} dB" for title, kspace in results.items()}
    print("PSNR on held-out samples:", ", ".join(f"{v} {k.lower()}" for k, v in scores.items()))
    panels = {f"{title}: {scores[title]}": kspace for title, kspace in results.items()}
    if scan.is_full:
        panels["Fully sampled"] = scan.kspace
    draw(panels, arguments.out / "mri.png")
    print(f"Wrote mri.png to {arguments.out}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
