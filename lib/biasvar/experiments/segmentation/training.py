"""SegNet's training step: random crops, colour jitter and class-weighted cross-entropy."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from biasvar.datasets.camvid import CLASSES, UNLABELLED, Scenes
from biasvar.harness.training import Schedule, train
from biasvar.models import vgg
from biasvar.models.segnet import Architecture, BayesianSegNet

MAX_ZOOM = 1.45
GAIN_STD, TINT_STD, OFFSET_STD = 0.2, 0.015, 3.0
CALIBRATION_FRAME_COUNT = 8


@dataclass(frozen=True)
class Recipe:
    """A network and its training.

    `crop` is the height and width of a training example, in cells of the network's grid. Classes are
    weighted by (median frequency / frequency) ** `balance`; SegNet's authors use a `balance` of 1.
    """

    architecture: Architecture
    schedule: Schedule
    crop: tuple[int, int]
    balance: float = 0.5

    def build(self) -> BayesianSegNet:
        model = BayesianSegNet(self.architecture, len(CLASSES))
        return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


@dataclass(frozen=True)
class PretrainedRecipe(Recipe):
    """A recipe whose encoder starts from VGG-16. See `vgg.initialize_encoder` for `filter_norm`.

    If `frozen_block_count` is given, only that many blocks come from VGG-16, and they are not trained.
    """

    frozen_block_count: int | None = None
    filter_norm: float = 10.0
    encoder: str = f"{vgg.VGG16_REPOSITORY}@{vgg.VGG16_REVISION}"


def compute_class_weights(labels: Tensor, balance: float) -> Tensor:
    counts = labels.flatten().bincount(minlength=len(CLASSES))[: len(CLASSES)].float()
    is_present = counts > 0
    return torch.where(is_present, (counts[is_present].median() / counts) ** balance, 0)


def sample_crop(frame: Tensor, labels: Tensor, crop: tuple[int, int], stride: int) -> tuple[Tensor, Tensor]:
    """A randomly scaled and flipped crop of a frame, and the label at the centre of each grid cell."""
    size = [stride * cell_count for cell_count in crop]
    zoom = MAX_ZOOM ** (2 * float(torch.rand(())) - 1)
    for axis, output_length in zip((-2, -1), size, strict=True):
        length = min(round(output_length / zoom), frame.shape[axis])
        start = int(torch.randint(frame.shape[axis] - length + 1, ()))
        frame, labels = frame.narrow(axis, start, length), labels.narrow(axis, start, length)
    # Only the CPU has the faster uint8 kernel.
    frame = F.interpolate(
        frame[None] if frame.is_cpu else frame[None].float(), size, mode="bilinear", antialias=True
    )[0]
    labels = F.interpolate(labels[None, None], crop, mode="nearest-exact")[0, 0]
    return (frame.flip(-1), labels.flip(-1)) if torch.rand(()) < 0.5 else (frame, labels)


def jitter_colors(frames: Tensor) -> Tensor:
    """Give each frame a random exposure, tint and black level."""
    gain, offset, tint = torch.randn(len(frames), 5, 1, 1, device=frames.device).split([1, 1, 3], dim=1)
    return (frames * (GAIN_STD * gain + TINT_STD * tint).exp() + OFFSET_STD * offset).clamp_(0, 255)


def train_segnet(
    model: BayesianSegNet,
    scenes: Scenes,
    class_weights: Tensor,
    recipe: Recipe,
    seed: int,
    checkpoint: Path | None = None,
) -> None:
    """Train `model` in place. The frames are moved to its device once, and cropped there."""
    device = next(model.parameters()).device
    frames, labels, class_weights = (t.to(device) for t in (scenes.frames, scenes.labels, class_weights))
    if isinstance(recipe, PretrainedRecipe):
        calibration_frames = frames[:: max(1, len(frames) // CALIBRATION_FRAME_COUNT)].float()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            vgg.initialize_encoder(
                model, vgg.load_vgg16(), calibration_frames, recipe.filter_norm, recipe.frozen_block_count
            )
        if recipe.frozen_block_count:
            model.first.requires_grad_(False)
            model.encoders[: recipe.frozen_block_count].requires_grad_(False)

    def compute_loss(batch: Tensor) -> Tensor:
        stride = recipe.architecture.stride
        crops = [sample_crop(frames[i], labels[i], recipe.crop, stride) for i in batch.tolist()]
        inputs, targets = (torch.stack(part) for part in zip(*crops, strict=True))
        logits = model.grid_logits(jitter_colors(inputs).contiguous(memory_format=torch.channels_last))
        return F.cross_entropy(logits, targets.long(), class_weights, ignore_index=UNLABELLED)

    train(model, compute_loss, len(scenes), recipe.schedule, seed=seed, checkpoint=checkpoint)
