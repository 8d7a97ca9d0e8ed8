"""The models that are timed, with random weights."""

import random
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from biasvar.models.segnet import FULL, Architecture, BayesianSegNet


def build_dense(
    *widths: int, p: float, make_activation: Callable[[int], list[nn.Module]] = lambda _: [nn.ReLU()]
) -> nn.Module:
    hidden = ([nn.Linear(a, b), *make_activation(b), nn.Dropout(p)] for a, b in pairwise(widths[:-1]))
    return nn.Sequential(*(layer for block in hidden for layer in block), nn.Linear(widths[-2], widths[-1]))


class ResidualNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(50, 128), nn.Linear(128, 7)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(128), build_dense(128, 256, 128, p=0.25)) for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first(x)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.last(hidden)


class LstmClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.drop, self.lstm, self.last = nn.Dropout(0.2), nn.LSTM(32, 64, batch_first=True), nn.Linear(64, 4)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.drop(self.lstm(self.drop(x))[0][:, -1]))


class GruClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.drop, self.last = nn.Embedding(1000, 48), nn.Dropout(0.3), nn.Linear(192, 5)
        self.gru = nn.GRU(48, 96, batch_first=True, bidirectional=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.last(self.drop(self.gru(self.drop(self.embedding(tokens)))[0].mean(1)))


class GuardedNetwork(nn.Module):
    """It branches on a value that depends on the dropout, though every draw takes the same branch."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = build_dense(784, 256, 256, 10, p=0.5)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.layers(x)
        return logits.nan_to_num() if logits.isnan().any() else logits


class UntraceableNetwork(GuardedNetwork):
    """Its Python code reads a float that depends on the dropout, which forces the per-draw loop."""

    def forward(self, x: Tensor) -> Tensor:
        logits = self.layers(x)
        return logits.clamp(max=30) if logits.max().item() > 30 else logits


class RandomShift(nn.Module):
    """Test-time augmentation with one shift and flip for each call."""

    def forward(self, images: Tensor) -> Tensor:
        if not self.training:
            return images
        images = images.roll((random.randint(-2, 2), random.randint(-2, 2)), (2, 3))
        return images.flip(3) if random.random() < 0.5 else images


class HuggingFaceLogits(nn.Module):
    """A Hugging Face model built from its configuration. The peers need a bare tensor as output."""

    def __init__(self, class_name: str, **settings: Any) -> None:
        import transformers

        super().__init__()
        model_class = getattr(transformers, class_name)
        self.model = model_class(model_class.config_class(**settings))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).logits


def build_torchvision(name: str, **settings: Any) -> nn.Module:
    import torchvision

    return getattr(torchvision.models, name)(**settings)


def build_vision_transformer(image_size: int, patch_size: int, layer_count: int, width: int) -> nn.Module:
    sizes = {"num_layers": layer_count, "num_heads": width // 64, "hidden_dim": width, "mlp_dim": 4 * width}
    rates = {"dropout": 0.1, "attention_dropout": 0.1}
    model = build_torchvision(
        "VisionTransformer", image_size=image_size, patch_size=patch_size, num_classes=10, **sizes, **rates
    )
    # torchvision initialises the head to 0, which would make every draw the same.
    nn.init.normal_(model.get_parameter("heads.head.weight"), std=0.05)
    return model


def build_augmented_classifier(width: int) -> nn.Module:
    features = [nn.Conv2d(3, width, 3), nn.ReLU(), nn.Conv2d(width, 2 * width, 3, 2), nn.ReLU()]
    return nn.Sequential(
        RandomShift(), *features, nn.AdaptiveAvgPool2d(2), nn.Flatten(), build_dense(8 * width, 64, 10, p=0.2)
    )


def build_compact_segnet() -> nn.Module:
    return BayesianSegNet(Architecture(((32, 32), (64, 64), (128, 128), (128, 128)), central=2, stride=4), 11)


build_malware_dense = partial(build_dense, 2351, 1024, 512, 2, p=0.5)
build_image_dense = partial(build_dense, 784, 300, 100, 10, p=0.2)
build_tiny_dense = partial(build_dense, 20, 64, 64, 3, p=0.3)
build_wide_output_dense = partial(build_dense, 512, 512, 512, 1000, p=0.3)
build_normalized_dense = partial(
    build_dense,
    100,
    256,
    256,
    256,
    5,
    p=0.1,
    make_activation=lambda width: [nn.BatchNorm1d(width), nn.GELU()],
)
build_full_segnet = partial(BayesianSegNet, FULL, 11)
build_mobilenet = partial(build_torchvision, "mobilenet_v3_small", num_classes=10)
# The peer libraries cannot sample attention dropout.
build_distilbert = partial(
    HuggingFaceLogits,
    "DistilBertForSequenceClassification",
    vocab_size=1000,
    dim=256,
    n_layers=2,
    n_heads=4,
    hidden_dim=1024,
    attention_dropout=0.0,
)
build_gpt2 = partial(HuggingFaceLogits, "GPT2LMHeadModel", use_cache=False, bos_token_id=0, eos_token_id=0)
SMALL_ENCODER = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 512,
}
build_longformer = partial(
    HuggingFaceLogits,
    "LongformerForSequenceClassification",
    vocab_size=1000,
    attention_window=32,
    **SMALL_ENCODER,
)
build_wav2vec2 = partial(
    HuggingFaceLogits,
    "Wav2Vec2ForSequenceClassification",
    conv_dim=(32,) * 7,
    mask_time_prob=0.0,
    **SMALL_ENCODER,
)
