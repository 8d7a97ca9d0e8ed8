import pytest
import torch
from torch import nn
from torch.testing import assert_close

from biasvar import decompose, mc_dropout, sample_logits
from biasvar.core import summary
from biasvar.core.summary import Reducer
from biasvar.experiments import examples
from tests.core.assertions import sample_normal


@pytest.mark.parametrize("term", ["bias", "variance", "entropy", "mutual_information", "loss"])
@pytest.mark.parametrize("uses_checkpoints", [False, True])
def test_errors_match_spread_between_repeats(term, uses_checkpoints, monkeypatch):
    if uses_checkpoints:
        monkeypatch.setattr(summary, "MAX_JACKKNIFE_ELEMENTS", 0)
    logits = sample_normal(100, 2000, 3) + torch.tensor([1, 0, -1])
    result = decompose(iter(logits), torch.zeros(2000).long())
    typical = getattr(result.stderr, term).square().mean().sqrt()
    assert 0.94 < typical / getattr(result, term).std() < (1.35 if term == "entropy" else 1.12)


@pytest.mark.parametrize("draws", [7, 35])
def test_checkpoint_errors_of_a_plain_mean_match_batch_means(draws):
    logits, labels = sample_normal(draws, 4, 3), torch.zeros(4).long()
    target = summary.Target(labels[None], labels.double(), is_outcome=True)
    replicates = (
        Reducer(target=target).reduce_stream([logits], draws, uses_checkpoints=True).get_error_statistics()
    )
    count, losses = min(draws, 10), -logits.log_softmax(2)[..., 0]
    groups = (losses - losses.mean(0)).tensor_split([draws * k // count for k in range(1, count)])
    expected = (
        torch.stack([group.sum(0) for group in groups]).square().sum(0) * count / (count - 1) / draws**2
    )
    assert_close((replicates["bias"] + replicates["variance"]).var(0, correction=0) * (count - 1), expected)


def test_two_errors_cover_the_variance_of_a_trained_network():
    model, x, _ = examples.train_digit_classifier()
    logits = sample_logits(model, x[:200], draws=20_000)
    exact = decompose(logits, kind="logits", return_mixtures=False)
    runs = [decompose(block) for block in logits[:4000].split(100)]
    errors = torch.stack([run.variance for run in runs]) - exact.variance
    estimates = torch.stack([run.stderr.variance for run in runs])
    coverage = (errors.abs() <= 2 * estimates).double().mean(0)
    ratios = estimates / errors.square().mean(0).sqrt()
    most_confident, *_, least_confident = exact.entropy.argsort().chunk(4)
    assert coverage.mean() >= 0.88
    assert coverage[most_confident].mean() >= 0.8
    assert ratios[:, least_confident].median() <= 2
    assert ratios[:, most_confident].median() <= 6


def test_error_of_mean_allows_for_shared_draws():
    logits = sample_normal(100, 1, 3)
    result = decompose(logits.expand(-1, 50, -1))
    assert result.stderr.mean("variance") == pytest.approx(decompose(logits).stderr.mean("variance"))
    assert result.stderr.bias is None


def test_checkpoint_error_of_mean_spans_batches(monkeypatch):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Dropout(), nn.Linear(8, 3)), torch.randn(1, 8)
    monkeypatch.setattr("biasvar.core.collectors.MAX_JACKKNIFE_ELEMENTS", 0)
    result = mc_dropout(model, x.expand(5, -1), batch_size=3)
    assert result.stderr.mean("variance") == pytest.approx(
        mc_dropout(model, x).stderr.mean("variance"), rel=1e-4
    )


def test_errors_are_nan_for_too_few_draws():
    one, two = (decompose(sample_normal(draws, 4, 3), [0, 1, 2, 0]).stderr for draws in (1, 2))
    assert all(
        errors.isnan().all() for errors in (one.bias, one.variance, two.variance, two.mutual_information)
    )
    assert (two.bias > 0).all()


def test_identical_draws_have_no_error():
    assert decompose(sample_normal(1, 9, 3).expand(20, -1, -1)).stderr.variance.max() < 1e-15


@pytest.mark.parametrize("term", ["variance", "mutual_information"])
@pytest.mark.parametrize("class_count", [2, 5, 60])
@pytest.mark.parametrize("spread", [1e-5, 1e-8, 1e-10])
def test_relative_error_is_independent_of_a_small_spread(term, class_count, spread):
    center, *noise = sample_normal(101, 20, class_count).double()
    results = [decompose(center + scale * torch.stack(noise)) for scale in (spread, 1e-3)]
    actual, expected = (getattr(result.stderr, term) / getattr(result, term) for result in results)
    assert_close(actual, expected, rtol=1e-2, atol=0)


@pytest.mark.parametrize("draws", [5, 50])
def test_errors_ignore_later_writes_to_arguments(draws):
    logits, labels = sample_normal(draws, 600, 10), torch.zeros(600).long()
    expected, result = decompose(logits, labels).stderr.bias, decompose(logits, labels)
    logits.zero_()
    labels.fill_(1)
    assert torch.equal(result.stderr.bias, expected)


def test_errors_when_one_member_has_nearly_all_the_weight():
    logits, weights = sample_normal(4, 2, 3), torch.tensor([1, 1e-20, 2e-20, 3e-20])
    replicates = [decompose(logits[k], weights=weights[k]).variance for k in ~torch.eye(4, dtype=bool)]
    expected = (torch.stack(replicates).var(0, correction=0) * 3).sqrt()
    assert_close(decompose(logits, weights=weights).stderr.variance, expected)
