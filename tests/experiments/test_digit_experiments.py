"""The three digit experiments: their stored results, their rules, and the paper profile in miniature."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from biasvar import decompose
from biasvar.datasets.mnist import DigitData, Digits, load_mnist_subset
from biasvar.experiments import adversarial, latent_space, mnist
from biasvar.experiments.attacks import predict_logits
from biasvar.harness import digits
from biasvar.harness.run import Run
from biasvar.harness.summaries import compute_percentage
from biasvar.harness.training import Schedule

EXPERIMENTS = (mnist, latent_space, adversarial)


def test_stored_network_accuracy(real_data):
    test = digits.load_digit_data(Run()).test
    assert (
        compute_percentage(
            predict_logits(digits.load_digit_network(Run()), test.images).argmax(1) == test.labels
        )
        >= 99
    )


def find_verdict(claims, text):
    (verdict,) = (claim.verdict for claim in claims if text in claim.statement)
    return verdict


@pytest.mark.parametrize(("factor", "expected"), [(1.5, "reproduced"), (0.5, "not reproduced")])
def test_mixture_verdict_follows_table(monkeypatch, factor, expected):
    table = mnist.load_rotation_table(Run())
    for column in ("loss", "scaled_loss"):
        table[f"geometric_{column}"] = factor * table[f"arithmetic_{column}"]
    monkeypatch.setattr(mnist, "load_rotation_table", lambda run: table)
    assert find_verdict(mnist.evaluate_claims(Run()), "smaller log loss") == expected


def test_attack_trends_fail_when_sizes_are_reversed(monkeypatch):
    table = adversarial.load_attack_table(Run())
    for attack, sizes in (("single", adversarial.STEP_SIZES), ("iterated", adversarial.ITERATIONS)):
        rows = table.attack == attack
        table.loc[rows, "size"] = table["size"][rows].map(dict(zip(sizes, sizes[::-1], strict=True)))
    monkeypatch.setattr(adversarial, "load_attack_table", lambda run: table)
    assert find_verdict(adversarial.evaluate_claims(Run()), "bias grows with") == "not reproduced"


def test_spurious_region_claim_fails_for_ideal_detector(monkeypatch):
    points = latent_space.load_point_table(Run())
    points = points.assign(variance_percentile=1.0, novelty_percentile=1.0)
    monkeypatch.setattr(latent_space, "load_point_table", lambda run: points)
    assert find_verdict(latent_space.evaluate_claims(Run()), "spurious") == "not reproduced"


def test_rotation_matches_rot90():
    images = load_mnist_subset().test[:3].images
    for turns in range(3):
        torch.testing.assert_close(
            mnist.rotate_images(images, 90 * turns), images.rot90(turns, (2, 3)), atol=1e-4, rtol=0
        )


def test_attacked_and_calibration_digits_are_disjoint():
    attacked, held_out = adversarial.split_digits(Run("builtin"))
    pixels = torch.cat([attacked.pixels, held_out.pixels])
    assert len(pixels.unique(dim=0)) == len(pixels)
    for profile, sizes in adversarial.CONFIGS.items():
        assert sizes.attacked_count + sizes.calibration_count <= (1000 if profile == "builtin" else 10_000)


def test_assign_regions():
    class FirstTwoPixels:
        def encode(self, images):
            return 4 * images[:, 0, 0, :2] - 2

    pixels = torch.randint(
        256, (3000, 1, 1, 2), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    square = Digits(pixels, torch.zeros(3000))
    codes = latent_space.build_grid(41)
    d = decompose(logits=torch.stack([0.1 - codes[:, 0], codes[:, 0] - 0.1], 1).expand(3, -1, -1))
    points = latent_space.tabulate_points(FirstTwoPixels(), DigitData(square[:2500], square[2500:]), codes, d)
    along = points[points.y == 0].set_index("x").region
    assert along[[-0.8, 0, 0.4, 0.8, 3.2, 4.4]].tolist() == [
        "interior",
        *["boundary"] * 2,
        "interior",
        "near",
        "far",
    ]


def test_paper_profile_with_small_configs(monkeypatch):
    builtin, brief = load_mnist_subset(), Schedule(2, 16)
    monkeypatch.setattr(digits, "load_mnist", lambda: DigitData(builtin.train[:200], builtin.test[:60]))
    monkeypatch.setitem(digits.CONFIGS, "paper", digits.TrainingConfig((2, 2), brief))
    monkeypatch.setitem(latent_space.CONFIGS, "paper", latent_space.Config((8, 8), brief, 9))
    monkeypatch.setitem(adversarial.CONFIGS, "paper", adversarial.Config(10, 40, 3))
    monkeypatch.setattr(mnist, "ANGLES", (0, 180))
    monkeypatch.setattr(adversarial, "STEP_SIZES", (0.0, 0.2))
    run = Run("paper")
    for experiment in EXPERIMENTS:
        experiment.compute_results(run)
    counts = mnist.load_rotation_table(run).groupby(["replicate", "angle"])["count"].sum()
    assert counts.tolist() == [60] * 6
    assert latent_space.load_point_table(run).groupby("replicate").size().tolist() == [81] * 3
    attacked = adversarial.select_rows(adversarial.load_attack_table(run), "single")
    by_rate = adversarial.load_rate_table(run).query("rate == 0.5")
    np.testing.assert_allclose(attacked.variance, by_rate.variance, rtol=1e-5)
    first, other = (digits.load_digit_network(each).head[1].weight for each in (run, replace(run, seed=5)))
    assert not torch.equal(first, other)
