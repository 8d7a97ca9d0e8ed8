"""Models that read `torch.is_grad_enabled`, which is false during sampling."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from biasvar import sample_logits
from tests.core.dropout.helpers import X


class GradModeBlock(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, h):
        return self.function(h)


def build_model(function):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), GradModeBlock(function), nn.Dropout(0.05), nn.Linear(8, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda h: F.dropout(h, 0.5, torch.is_grad_enabled()),
        lambda h: F.dropout(h, 0.5) if torch.is_grad_enabled() else h,
        lambda h: h + torch.randn_like(h) if torch.is_grad_enabled() else h,
    ],
)
def test_randomness_that_depends_on_grad_mode_is_refused(function):
    model = build_model(function)
    with pytest.raises(ValueError, match=r"GradModeBlock.*is_grad_enabled"):
        sample_logits(model, X)
    actual = sample_logits(model, X, deterministic_modules=GradModeBlock)
    model[1] = nn.Identity()
    assert_close(actual, sample_logits(model, X))


def test_grad_mode_read_without_randomness_is_accepted():
    model = build_model(lambda h: h.relu() if torch.is_grad_enabled() else h.relu_())
    actual = sample_logits(model, X)
    model[1] = nn.ReLU()
    assert_close(actual, sample_logits(model, X))
