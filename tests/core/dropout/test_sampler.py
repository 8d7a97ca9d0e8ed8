"""The draws of each model in the zoo, by the graph and by the loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from biasvar import mc_dropout, sample_logits
from biasvar.core.dropout.masks import MaskSource, draw_device_masks
from biasvar.core.graph.dropout_site import DropoutSite
from tests.core.dropout.helpers import X, assert_matches_training_loop, sample_with_graph, sample_with_loop
from tests.core.dropout.zoo import (
    MODELS,
    SHARED_MASK_MODELS,
    FunctionalModel,
    build_model,
    build_norm,
    run_plain,
)

# Their control flow, shapes or memory accesses cannot be represented in a graph.
LOOP_MODELS = {
    "branching on the dropout",
    "selection by dropout",
    "through numpy",
    "dynamic shape",
    "in place on a flattened convolution",
    "skipping a layer",
    "on weights in a new Parameter",
    "deepcopy",
    "gathered into a new tensor",
}


@pytest.mark.parametrize("name", MODELS)
def test_draws_match_training_loop(name):
    assert_matches_training_loop(build_model(name), X[:2], draws=400)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("row_count", [1, 5])
def test_graph_matches_loop(name, row_count, capfd):
    model, x = build_model(name), X[:row_count]
    actual = (sample_logits if name in LOOP_MODELS else sample_with_graph)(model, x, draws=6, seed=3)
    assert_close(actual, sample_with_loop(model, x, draws=6, seed=3))
    assert not torch.allclose(actual, sample_logits(model, x, draws=6, seed=4))
    assert not capfd.readouterr().err


@pytest.mark.parametrize("name", SHARED_MASK_MODELS)
def test_shared_masks_are_independent_of_batching_and_order(name):
    model, order = build_model(name), [3, 0, 4, 1, 2]
    expected = sample_logits(model, X, draws=4)
    assert_close(sample_logits(model, X[order], draws=4, batch_size=2), expected[:, order])
    assert_close(sample_logits(model, X[4:], draws=7)[:4], expected[:, 4:])


@pytest.mark.parametrize("batch_size", [None, 1, 2])
@pytest.mark.parametrize("name", ["plain", "mask from rand", "through numpy"])
def test_unshared_masks_are_independent_between_rows(name, batch_size):
    model, x = build_model(name), X[:1].expand(4, -1)
    draws = sample_logits(model, x, draws=300, batch_size=batch_size, shared_masks=False)
    assert (draws[..., 0].T.corrcoef() - torch.eye(4)).abs().max() < 0.25
    assert_matches_training_loop(model, x, batch_size=batch_size, shared_masks=False)


def test_cpu_masks_are_stable_across_releases():
    """Stored results depend on this stream."""
    masks = MaskSource(7, torch.device("cpu")).draw_masks(
        DropoutSite(1, 0.5, (1, 9), "inverted"), range(2, 4)
    )
    assert masks.int().flatten().tolist() == [1, 0, 1, 0, 0, 1, 1, 1, 0, 1, 0, 0, 0, 1, 1, 1, 0, 0]


@pytest.mark.parametrize("shape", [(1, 7), (3, 2**15)])
def test_device_masks_are_independent_of_block_size(shape):
    def draw(*bounds):
        return draw_device_masks((0, 1), 0.3, shape, range(*bounds), torch.device("cpu"))

    masks = draw(140)
    assert torch.equal(torch.cat([draw(0, 1), draw(1, 50), draw(50, 130), draw(130, 140)]), masks)
    assert masks.float().mean() == pytest.approx(0.7, abs=0.05)
    assert not torch.equal(masks[:12], masks[128:])


def test_model_that_reuses_output_buffer():
    buffer = torch.empty(len(X), 3)
    model = FunctionalModel(lambda m, h, training: buffer[: len(h)].copy_(run_plain(m, h, training)))
    expected = sample_logits(nn.Sequential(model.first, nn.ReLU(), nn.Dropout(), model.last), X, draws=6)
    assert_close(sample_with_loop(model, X, draws=6), expected)
    assert_close(sample_logits(model, X, draws=6), expected)


class Functional(nn.Module):
    def forward(self, h):
        return F.dropout(h, 0.5, self.training)


WRAPPERS = [torch.fx.symbolic_trace, torch.compile, nn.DataParallel]
# torch 2.16 has no TorchScript compiler.
WRAPPERS += [torch.jit.script] if hasattr(torch.jit, "script") else []


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("dropout", [nn.Dropout, Functional])
def test_wrapped_model_matches_original(wrap, dropout):
    model = nn.Sequential(nn.Linear(6, 8), build_norm(nn.BatchNorm1d, 8), dropout(), nn.Linear(8, 3))
    wrapped = wrap(copy.deepcopy(model)).eval()
    # DataParallel moves its module to a GPU if there is one.
    model.to(next(wrapped.parameters()).device)
    modes = [module.training for module in wrapped.modules()]
    assert_close(sample_logits(wrapped, X, draws=4), sample_logits(model, X, draws=4))
    assert modes == [module.training for module in wrapped.modules()]


@pytest.mark.parametrize(
    "model",
    [
        nn.Linear(6, 3),
        FunctionalModel(run_plain, drop=nn.Dropout(0.0)),
        FunctionalModel(lambda m, h, _: (m.drop(h), m.last(h))[1]),
        FunctionalModel(lambda m, h, _: m.last(h.as_strided(h.shape, h.stride()))),
        FunctionalModel(lambda m, h, _: (m.drop(h), m.last(h * torch.tensor([2.0] * 8)))[1]),
    ],
)
@pytest.mark.parametrize("batch_size", [None, 2])
def test_model_without_dropout_raises(model, batch_size):
    with pytest.raises(ValueError, match="no dropout"):
        mc_dropout(model, X, batch_size=batch_size)


def test_model_that_takes_gradients_raises_with_hint():
    @torch.enable_grad()
    def compute_forces(m, h, training):
        return m.last(torch.autograd.grad(m.drop(h.requires_grad_()).square().sum(), h)[0])

    with pytest.raises(RuntimeError, match="cannot take gradients while it is being sampled"):
        mc_dropout(FunctionalModel(compute_forces), X)


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)])
@pytest.mark.parametrize("name", ["convolutional", "transformer", "LSTM"])
def test_caller_context_preserves_draws(context, name):
    model = build_model(name)
    with context():
        actual = sample_with_graph(model, X, draws=3)
    assert_close(actual.float(), sample_logits(model, X, draws=3), atol=0.05, rtol=0.05)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_model_dtype_preserves_variance(dtype):
    model = build_model("functional beside BatchNorm")
    expected = mc_dropout(model, X).variance
    assert_close(mc_dropout(model.to(dtype), X.to(dtype)).variance, expected, rtol=0.05, atol=0)


@pytest.mark.parametrize("max_elements", [0, 45, 2**25])
def test_loop_reuses_linear_outputs_before_the_first_random_number(max_elements, monkeypatch):
    """Each layer's output has 30 elements, and is modified in place."""

    class BranchingModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.last = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)

        def forward(self, x):
            hidden = F.dropout(self.second(self.first(x).add_(1)).mul_(2), 0.5, self.training)
            return self.last(hidden if hidden.sum() > 0 else -hidden)

    torch.manual_seed(0)
    model, weights = BranchingModel(), []
    expected = sample_with_loop(model, X, draws=30)
    monkeypatch.setattr("biasvar.core.dropout.sampler.MAX_PREFIX_ELEMENTS", max_elements)
    monkeypatch.setattr(
        "biasvar.core.dropout.dispatch.linear", lambda x, w, b: weights.append(w) or F.linear(x, w, b)
    )
    assert torch.equal(sample_logits(model, X, draws=30), expected)
    is_reused = [sum(w is layer.weight for w in weights) < 30 for layer in model.children()]
    assert is_reused == [max_elements >= 30, max_elements >= 60, False]
