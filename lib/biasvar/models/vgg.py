"""Initialisation of a SegNet encoder from VGG-16, pretrained on ImageNet."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from torch import Tensor

from biasvar.models.segnet import BayesianSegNet

VGG16_REPOSITORY = "timm/vgg16.tv_in1k"
VGG16_REVISION = "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"
VGG16_CONVOLUTION_INDICES = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)


def load_vgg16() -> list[tuple[Tensor, Tensor]]:
    """The weight and bias of each convolution. The first call downloads 553 MB from Hugging Face."""
    path = hf_hub_download(VGG16_REPOSITORY, "model.safetensors", revision=VGG16_REVISION)
    with safe_open(path, "pt") as file:
        return [
            (file.get_tensor(f"features.{index}.weight"), file.get_tensor(f"features.{index}.bias"))
            for index in VGG16_CONVOLUTION_INDICES
        ]


@torch.no_grad()
def initialize_encoder(
    model: BayesianSegNet,
    convolutions: list[tuple[Tensor, Tensor]],
    frames: Tensor,
    filter_norm: float,
    block_count: int | None = None,
) -> None:
    """Make the encoder compute the features of `convolutions` on `frames`, each scaled to unit variance.

    If `block_count` is given, the deeper blocks keep their weights.

    VGG-16 has no batch normalisation, so each layer's shift is set from the statistics of `frames`. A layer
    that is wider than its source repeats channels, and the copies split their outgoing weights at random.

    Batch normalisation cancels the scale of a filter. Under Adam, the effective learning rate of the
    pretrained filters is therefore inversely proportional to `filter_norm`.
    """
    blocks: list[Any] = [[model.first, *model.encoders[0].children()], *model.encoders[1:].children()]
    pretrained = iter(convolutions)
    features = copy.deepcopy(model.front).train()(frames)
    input_channels, input_scale = torch.arange(3, device=frames.device), frames.new_ones(3)
    for block in blocks[:block_count]:
        for convolution, norm, _ in block:
            weight, bias = (tensor.to(frames) for tensor in next(pretrained))
            channels = torch.arange(convolution.out_channels, device=frames.device) % len(weight)
            weight = weight[channels]
            shares = 0.5 + torch.rand(convolution.weight.shape[:2], device=frames.device)
            totals = shares.new_zeros(weight.shape[:2]).index_add_(1, input_channels, shares)
            factors = input_scale * shares / totals[:, input_channels]
            weight = weight[:, input_channels] * factors[..., None, None]

            features = F.conv2d(features, weight, bias[channels], padding=1)
            std, mean = torch.std_mean(features, (0, 2, 3))
            convolution.weight.copy_(filter_norm * F.normalize(weight, dim=(1, 2, 3)))
            norm.bias.copy_(mean / std)
            features, input_channels, input_scale = F.relu(features / std[:, None, None]), channels, std
        features = F.max_pool2d(features, 2, ceil_mode=True)
