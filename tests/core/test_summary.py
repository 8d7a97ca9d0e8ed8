"""Each fast path from draws to terms, against `Categorical`'s float64 arithmetic."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from biasvar import decompose
from biasvar.core import memory, summary, sums
from biasvar.core.categorical import (
    Categorical,
    DirectCategorical,
    DirectFloat32Categorical,
    Float32Categorical,
)
from biasvar.core.summary import Reducer
from biasvar.core.sums import GROUP_COUNT, MIXTURES, TERMS, RunningSums, SumOptions, Target


def build_target(labels):
    return Target(labels[None], torch.zeros_like(labels, dtype=torch.float64), is_outcome=True)


@st.composite
def draw_ensemble(draw, class_counts, draw_counts=(1, 2, 3, 12, 45)):
    """Each position has its own spread, from 0 to 100, and its own confidence."""
    torch.manual_seed(draw(st.integers(0, 10**6)))
    draws, rows = draw(st.sampled_from(draw_counts)), draw(st.integers(1, 9))
    classes, rest = draw(st.sampled_from(class_counts)), draw(st.sampled_from([(), (3, 2)]))
    lowest, highest = draw(st.sampled_from([(-6, 2), (-2, 0.5)]))
    spread = 10 ** torch.empty(rows, 1, *rest).uniform_(lowest, highest) * (torch.rand(rows, 1, *rest) > 0.1)
    center = draw(st.sampled_from([0.1, 1, 5])) * torch.randn(rows, classes, *rest)
    logits = center + spread * torch.randn(draws, rows, classes, *rest)
    logits[:, :, 0] += draw(st.sampled_from([0, 30, 60, 400])) * torch.rand(rows, *rest)
    match draw(
        st.sampled_from(["none", "tie", "outlier", "late outlier", "masked", "late spread", "early spread"])
    ):
        case "tie":
            logits[0] = 0
        case "outlier":
            logits[0, :, 1] += draw(st.sampled_from([20, 100]))
        case "late outlier":
            logits[-1, :, 1] += 3000
        case "masked":
            logits[-1, :, 1] = -torch.inf
        case "late spread":
            logits[:5] = logits[0].clone()
        case "early spread":
            logits[2:] = logits[0].clone()
    return logits, build_target(torch.randint(classes, (rows, *rest)))


def sum_in_float64(logits):
    return RunningSums(Categorical, logits.transpose(1, 2).flatten(2), SumOptions(group_count=GROUP_COUNT))


def assert_matches_float64(logits, target, block_draws, rtol):
    reducer, reference = Reducer(target=target), sum_in_float64(logits)
    actual = reducer.reduce_stream(logits.split(block_draws)) if block_draws else reducer.reduce_stack(logits)
    target = target.flatten_positions(logits.device)
    expected = reference.compute_terms(target)
    for name, values in actual.terms.items():
        values = values.transpose(0, 1).flatten(1) if name in MIXTURES else values.flatten()
        assert_close(values, expected[name], rtol=rtol, atol=1e-260, msg=lambda m, name=name: f"{name}: {m}")
    return actual, expected, reference.compute_jackknife_terms(target) if len(logits) > 1 else {}


@settings(max_examples=100)
@given(draw_ensemble([2, 5, 60]), st.sampled_from([None, 1, 7]), st.sampled_from([300, 2**18]))
def test_direct_forms_match_relative_forms(ensemble, block_draws, block_size):
    logits, target = ensemble
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sums, "CPU_BLOCK_SIZE", block_size)
        patch.setattr(memory, "MIN_BUFFER_BYTES", block_size)
        actual, terms, replicates = assert_matches_float64(logits.double(), target, block_draws, 1e-6)
        # A replicate may be ill-conditioned where the whole is not, so its scale is that of the whole.
        for name, expected in replicates.items():
            scale = terms[name].nan_to_num(posinf=1.0) + terms["entropy"] * 1e-6 + 1e-260
            values = actual.get_error_statistics()[name].flatten(1)
            assert_close(values / scale, expected / scale, rtol=1e-6, atol=1e-6, equal_nan=True)


@settings(max_examples=150)
@given(draw_ensemble([2, 60, 500], (2, 3, 12, 100)), st.sampled_from([None, 1, 7]), st.booleans())
def test_float32_terms_have_relative_error_below_1e_4(ensemble, block_draws, is_large):
    with pytest.MonkeyPatch.context() as patch:
        if is_large:
            patch.setattr(summary, "MAX_JACKKNIFE_ELEMENTS", 0)
            patch.setattr(summary, "MAX_CACHED_ELEMENTS", 0)
        assert_matches_float64(*ensemble, block_draws, 1e-4)


@settings(max_examples=100)
@given(draw_ensemble([60, 500], (1, 2, 3, 12, 32)))
def test_sampled_stacks_have_relative_error_below_1e_4(ensemble):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(summary, "MIN_SAMPLED_BLOCKS", 0)
        assert_matches_float64(*ensemble, None, 1e-4)


@pytest.mark.parametrize(
    ("spread", "draw_count", "expected"),
    [
        (3, 5, DirectFloat32Categorical),
        (3, 50, Float32Categorical),
        (0.2, 5, Float32Categorical),
        (0.02, 5, DirectCategorical),
        (1e-5, 5, Categorical),
    ],
)
def test_sample_selects_the_cheapest_accurate_arithmetic(spread, draw_count, expected):
    torch.manual_seed(0)
    logits = torch.randn(100, 60) + spread * torch.randn(draw_count, 100, 60)
    assert summary._sample_family(Float32Categorical, logits, lambda block: block) is expected


@pytest.mark.parametrize(("margin", "spread", "top_spread"), [(0.6, 0.025, 0.0), (2.0, 0.012, 1.0)])
def test_float32_terms_of_nearly_uniform_members_whose_maximum_varies(margin, spread, top_spread):
    torch.manual_seed(0)
    logits = 0.1 * torch.randn(12, 50_000) + spread * torch.randn(3, 12, 50_000) - margin
    logits[..., :2] = spread * torch.randn(3, 12, 2) + top_spread * torch.randn(3, 12, 1)
    assert_matches_float64(logits, build_target(torch.zeros(12).long()), None, 5e-5)


@pytest.mark.parametrize("max_cached_elements", [0, 2**24])
@pytest.mark.parametrize("block_draws", [1, 300])
def test_stream_stays_accurate_after_an_outlying_first_draw(block_draws, max_cached_elements, monkeypatch):
    monkeypatch.setattr(summary, "MAX_CACHED_ELEMENTS", max_cached_elements)
    torch.manual_seed(0)
    noise = 1e-4 * torch.randn(1000, 20, 64)
    noise[0] *= 3000
    assert_matches_float64(
        torch.randn(20, 64) + noise, build_target(torch.zeros(20).long()), block_draws, 1e-4
    )


def test_float32_information_of_confident_members_whose_top_probability_rounds():
    torch.manual_seed(0)
    tail_masses = torch.logspace(-7, -4, 16)[:, None]
    logits = (tail_masses / 500).log() + 0.15 * torch.randn(2000, 16, 500)
    logits[..., 0] = 0
    assert_matches_float64(logits, build_target(torch.zeros(16).long()), None, 2e-5)


def test_float32_sums_stay_accurate_over_many_draws():
    torch.manual_seed(0)
    assert_matches_float64(torch.randn(2500, 1, 50), build_target(torch.tensor([0])), 1, 1e-5)


@pytest.mark.parametrize(("spread", "expected"), [(1.0, True), (0.05, True), (1e-3, False)])
def test_float32_is_used_for_well_conditioned_positions(spread, expected):
    torch.manual_seed(0)
    members = 0.1 * torch.randn(1000, 4) + spread * torch.randn(10, 1000, 4)
    running = RunningSums(Float32Categorical, members, SumOptions())
    assert running.family.is_accurate(running.compute_terms()).tolist() == [expected] * 4
    assert Reducer()._select_family(members) is Float32Categorical


@pytest.mark.parametrize("term", sorted(set(TERMS) - {"irreducible"}))
@pytest.mark.parametrize("block_size", [40, 2**18])
def test_gradients_cross_tiles_and_fallback_positions(term, block_size, monkeypatch):
    torch.manual_seed(0)
    spread = torch.tensor([1, 1e-5, 1, 1e-5, 3]).view(5, 1)
    logits = (torch.randn(5, 3) + spread * torch.randn(6, 5, 3)).double().requires_grad_()
    labels = torch.tensor([0, 1, 2, 0, 1])
    (expected,) = torch.autograd.grad(
        sum_in_float64(logits).compute_terms(build_target(labels))[term].sum(), logits
    )
    monkeypatch.setattr(sums, "CPU_BLOCK_SIZE", block_size)
    (actual,) = torch.autograd.grad(getattr(decompose(logits, labels), term).sum(), logits)
    assert_close(actual, expected, rtol=1e-7, atol=1e-14)
