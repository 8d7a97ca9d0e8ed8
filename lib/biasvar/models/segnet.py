"""Bayesian SegNet: an encoder and a decoder joined by pooling indices, with dropout in the central blocks."""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Architecture:
    """The sizes of a SegNet.

    Attributes
    ----------
    blocks
        The channels of each convolution of each encoder block. The decoder mirrors them.
    central
        How many of the deepest blocks, in the encoder and in the decoder, end in dropout.
    stride
        The side in pixels of a cell of the network's grid. Above 1, `CosineCells` describes each cell.
    """

    blocks: tuple[tuple[int, ...], ...]
    central: int
    stride: int = 1

    def build_front(self) -> tuple[nn.Module, int]:
        """The layer that maps a frame to the network's grid, and its channel count."""
        front = CosineCells(self.stride) if self.stride > 1 else nn.BatchNorm2d(3, affine=False)
        return front, front.num_features

    def get_decoder_widths(self, depth: int, encoder_widths: tuple[int, ...]) -> list[tuple[int, int]]:
        """The input and output channels of each convolution of the block that mirrors an encoder block."""
        return list(pairwise(encoder_widths[::-1]))


@dataclass(frozen=True)
class LightArchitecture(Architecture):
    """A cell is the mean of its pixels. A decoder block has one convolution, and the last block has none."""

    def build_front(self) -> tuple[nn.Module, int]:
        return nn.Sequential(nn.AvgPool2d(self.stride), nn.BatchNorm2d(3, affine=False)), 3

    def get_decoder_widths(self, depth: int, encoder_widths: tuple[int, ...]) -> list[tuple[int, int]]:
        return [(encoder_widths[-1], encoder_widths[0])] if depth else []


# Kendall, Badrinarayanan and Cipolla's network, whose encoder has the sizes of VGG-16.
FULL = Architecture(((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512)), central=3)


class CosineCells(nn.Module):
    """Describes each square cell of a frame by its lowest cosine frequencies, as JPEG does.

    Normalisation puts chroma and texture on the same scale as luminance, which shortens training.
    """

    basis: Tensor

    def __init__(self, side: int) -> None:
        super().__init__()
        cosines = torch.cos(torch.pi * torch.arange(side)[:, None] * (torch.arange(side) + 0.5) / side)
        frequencies = {(1, 1, 1): 4, (1, 0, -1): 2, (1, -2, 1): 2}  # brightness, then two opposed colours
        basis = [
            torch.einsum("c,iy,jx->ijcyx", torch.tensor(colour).float(), cosines[:count], cosines[:count])
            for colour, count in frequencies.items()
        ]
        self.register_buffer("basis", torch.cat([part.flatten(0, 1) for part in basis]), persistent=False)
        self.side, self.num_features = side, len(self.basis)
        self.normalise = nn.BatchNorm2d(self.num_features, affine=False)

    def forward(self, frames: Tensor) -> Tensor:
        # On a log scale exposure is a shift, which the mean removes. The offset damps noise near black.
        log_frames = (frames + 12).log()
        log_frames = log_frames - log_frames.mean((1, 2, 3), keepdim=True)
        return self.normalise(F.conv2d(log_frames, self.basis, stride=self.side))


class BayesianSegNet(nn.Module):
    """Maps frames ``[batch, 3, height, width]`` with values from 0 to 255 to logits for every pixel."""

    def __init__(self, architecture: Architecture, classes: int) -> None:
        super().__init__()
        blocks = architecture.blocks
        channels = blocks[0][0]
        self.front, front_channels = architecture.build_front()
        self.first = _build_conv_block(front_channels, channels)
        self.encoders, self.decoders = nn.ModuleList(), nn.ModuleList()
        self.encoder_dropouts, self.decoder_dropouts = nn.ModuleList(), nn.ModuleList()
        for depth, block in enumerate((blocks[0][1:], *blocks[1:])):
            widths = (channels, *block)
            self.encoders.append(nn.Sequential(*(_build_conv_block(*pair) for pair in pairwise(widths))))
            decoder_widths = architecture.get_decoder_widths(depth, widths)
            self.decoders.append(nn.Sequential(*(_build_conv_block(*pair) for pair in decoder_widths)))
            is_central = depth >= len(blocks) - architecture.central
            for dropouts in (self.encoder_dropouts, self.decoder_dropouts):
                dropouts.append(nn.Dropout(0.5) if is_central else nn.Identity())
            channels = widths[-1]
        self.classifier = nn.Conv2d(blocks[0][0], classes, 3, padding=1)

    def grid_logits(self, frames: Tensor) -> Tensor:
        """The logits on the network's own grid, which is coarser than the frame by the stride."""
        features = self.first(self.front(frames))
        pooling_records = []
        for encoder, dropout in zip(self.encoders, self.encoder_dropouts, strict=True):
            features = encoder(features)
            size = features.shape[2:]
            features, indices = F.max_pool2d(features, 2, ceil_mode=True, return_indices=True)
            pooling_records.append((indices, size))
            features = dropout(features)
        for depth, (indices, size) in reversed(list(enumerate(pooling_records))):
            features = F.max_unpool2d(features, indices, (2, 2), output_size=size)
            features = self.decoder_dropouts[depth](self.decoders[depth](features))
        return self.classifier(features)

    def forward(self, frames: Tensor, pixel_step: int = 1) -> Tensor:
        """The logits at the centre of each square of side `pixel_step`; by default, at every pixel."""
        size = [length // pixel_step for length in frames.shape[2:]]
        return F.interpolate(self.grid_logits(frames), size, mode="bilinear")


def _build_conv_block(in_channels: int, out_channels: int) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    # Unpooling pairs decoder channels with encoder channels; starting near the identity makes them alike.
    convolution.weight.data += nn.init.dirac_(torch.empty_like(convolution.weight))
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))
