"""The paper's section 4.2 and Figure 3: the decomposition under attack, and detectors built on it."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import cast

import numpy as np
import pandas as pd
from torch import Tensor, nn

from biasvar import mc_dropout
from biasvar.datasets.mnist import Digits
from biasvar.experiments import attacks
from biasvar.experiments.detection import FALSE_POSITIVE_RATE, compute_percentiles
from biasvar.harness import digits
from biasvar.harness.grouped import (
    estimate_proportion,
    estimate_ratio,
    estimate_ratio_of_means,
    estimate_slope,
)
from biasvar.harness.run import Run
from biasvar.harness.summaries import UNCERTAINTIES, tabulate_decomposition
from biasvar.harness.verdicts import Claim, Condition, evaluate_condition, vary_thresholds

STEP_SIZES = (0.0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5)
# The step size at which detectors are compared.
REFERENCE_STEP = 0.2
TARGET_CLASS, ITERATED_STEP = 0, 0.01
ITERATIONS = (0, 3, 6, 10, 13, 16, 20, 25, 30, 35, 40, 45, 50, 60, 70, 80, 100, 125, 150, 200)
SCORES = (*UNCERTAINTIES, "confidence")
LOCATION = "Section 4.2, Figure 3"


@dataclass(frozen=True)
class Config:
    """How many test digits are attacked, how many others set the thresholds, and the longest attack."""

    attacked_count: int
    calibration_count: int
    iterations: int


CONFIGS = {"builtin": Config(100, 500, 100), "book": Config(500, 4000, 200), "paper": Config(5000, 5000, 200)}


def split_digits(run: Run) -> tuple[Digits, Digits]:
    """The test digits to attack and the held-out ones that set thresholds: fixed, random and disjoint."""
    shuffled, config = digits.load_shuffled_test_digits(run), CONFIGS[run.profile]
    return shuffled[: config.attacked_count], shuffled[-config.calibration_count :]


def exclude_target_class(batch: Digits) -> Digits:
    """The digits whose label is not `TARGET_CLASS`."""
    return batch[batch.labels != TARGET_CLASS]


def load_attack_table(run: Run) -> pd.DataFrame:
    """Sums over `count` digits for each `replicate`, `attack`, `size`, `source` and `group`.

    `attack` is ``"single"``, equation (31), or ``"iterated"``, equation (32), whose `size` counts iterations.
    `source` is ``"attack"`` or ``"noise"``. The sums are those of `_score_digits` and `_apply_detectors`.
    """
    config = CONFIGS[run.profile]
    counts = [count for count in ITERATIONS if count <= config.iterations]

    def compute_parts(replicate: int) -> Iterator[pd.DataFrame]:
        model, seed = digits.load_digit_network(run, replicate), run.seed + replicate
        clean, held_out = split_digits(run)
        calibration = _score_digits(model, held_out.images, held_out.labels, seed)
        non_target = exclude_target_class(clean)
        iterates = attacks.run_iterative_fgsm(model, non_target.images, counts, TARGET_CLASS, ITERATED_STEP)
        sweeps: list[tuple[str, Digits, Sequence[float], Iterator[Tensor]]] = [
            ("single", clean, STEP_SIZES, attacks.run_fgsm(model, clean.images, STEP_SIZES)),
            ("iterated", non_target, counts, iterates),
        ]
        for attack, batch, sizes, sweep in sweeps:
            for size, attacked in zip(sizes, sweep, strict=True):
                noisy = attacks.add_matched_noise(batch.images, attacked, seed)
                for source, images in {"attack": attacked, "noise": noisy}.items():
                    rows = _apply_detectors(_score_digits(model, images, batch.labels, seed), calibration)
                    yield _sum_blocks(rows).assign(attack=attack, size=size, source=source)

    settings = {"steps": STEP_SIZES, "counts": counts, "target": TARGET_CLASS, "step": ITERATED_STEP}
    settings |= {"false_positive_rate": FALSE_POSITIVE_RATE, "blocks": digits.BLOCK_COUNT, **asdict(config)}
    return digits.load_replicate_table(run, "adversarial/attack-sums", compute_parts, **settings)


def load_rate_table(run: Run) -> pd.DataFrame:
    """Equation (31): sums over `count` digits for each dropout `rate`, `replicate`, `size` and `group`."""

    def compute_parts(replicate: int) -> Iterator[pd.DataFrame]:
        clean = split_digits(run)[0]
        for rate in digits.DROPOUT_RATES:
            model = digits.load_digit_network(run, replicate, rate)
            for size, images in zip(
                STEP_SIZES, attacks.run_fgsm(model, clean.images, STEP_SIZES), strict=True
            ):
                rows = _score_digits(model, images, clean.labels, run.seed + replicate)
                sums = _sum_blocks(rows[["count", "correct", "bias", "variance"]])
                yield sums.assign(rate=rate, size=size)

    settings = {"sizes": STEP_SIZES, "rates": digits.DROPOUT_RATES, "blocks": digits.BLOCK_COUNT}
    settings |= asdict(CONFIGS[run.profile])
    return digits.load_replicate_table(run, "adversarial/rate-sums", compute_parts, **settings)


def compute_results(run: Run) -> None:
    load_attack_table(run)
    load_rate_table(run)


def select_rows(table: pd.DataFrame, attack: str, source: str = "attack") -> pd.DataFrame:
    return table[(table.attack == attack) & (table.source == source)]


def find_undetected_iterations(iterated: pd.DataFrame) -> list[int]:
    """The numbers of iterations at which most digits are misclassified and pass the two-sided detector."""
    sums = iterated.groupby("size")[["undetected", "count"]].sum()
    return sums.index[sums.undetected > sums["count"] / 2].astype(int).tolist()


def _score_digits(model: nn.Module, images: Tensor, labels: Tensor, seed: int) -> pd.DataFrame:
    """A row for each digit. `error_probability` and `error_bias` are zero unless it is misclassified."""
    d = mc_dropout(model, images, labels, draws=digits.DRAWS, seed=seed)
    rows = tabulate_decomposition(d)
    predicted_class = rows.pop("predicted_class")
    is_error = predicted_class != labels.numpy()
    return rows.assign(
        count=1,
        correct=~is_error,
        error=is_error,
        error_probability=is_error * cast(Tensor, d.arithmetic_mixture).amax(1).numpy(),
        error_bias=is_error * rows.bias,
        predicted_target=predicted_class == TARGET_CLASS,
        # The negative log odds rank digits as 1 - max p does, without ties at 0.
        confidence=-attacks.compute_log_odds(attacks.predict_logits(model, images)).numpy(),
    )


def _apply_detectors(rows: pd.DataFrame, calibration: pd.DataFrame) -> pd.DataFrame:
    """Add ``SCORE_auroc``, ``SCORE_one_sided`` and ``SCORE_two_sided`` for each of `SCORES`.

    For the variance, ``two_sided_RATE`` varies the false positive rate, and `undetected` marks the errors
    that the two-sided detector passes.
    """
    tails = {}
    for score in SCORES:
        percentiles = compute_percentiles(calibration[score], rows[score])
        tails[score] = 2 * np.minimum(percentiles, 1 - percentiles)
        rows[f"{score}_auroc"] = percentiles
        rows[f"{score}_one_sided"] = percentiles > 1 - FALSE_POSITIVE_RATE
        rows[f"{score}_two_sided"] = tails[score] < FALSE_POSITIVE_RATE
    for rate in FALSE_POSITIVE_RATE * np.array([0.5, 1, 2]):
        rows[f"two_sided_{rate:g}"] = tails["variance"] < rate
    return rows.assign(undetected=rows.error & ~rows.variance_two_sided).drop(columns="confidence")


def _sum_blocks(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(group=digits.assign_blocks(len(rows))).groupby("group", as_index=False).sum()


def evaluate_claims(run: Run) -> list[Claim]:
    table, data = load_attack_table(run), digits.get_data_name(run)
    return [
        *_evaluate_single_step_claims(select_rows(table, "single"), load_rate_table(run), data),
        _evaluate_detection_claim(table[table.attack == "single"], data),
        *_evaluate_iterated_claims(select_rows(table, "iterated"), data),
    ]


def _evaluate_single_step_claims(table: pd.DataFrame, rates: pd.DataFrame, data: str) -> Iterator[Claim]:
    def evaluate_trend(subject: str, column: str, count: str = "count") -> Condition:
        return vary_thresholds(
            lambda largest_step: evaluate_condition(
                f"Over steps up to {largest_step:g}, the slope of {subject} is above 0",
                estimate_slope(table[table["size"] <= largest_step], "size", column, count),
                "+.2f",
                above=0,
            ),
            largest_step=STEP_SIZES[-1] / 2,
        )

    slope = estimate_slope(rates[rates["size"] == 0], "rate", "variance")
    conditions = {
        "Under FGSM the bias grows with the step size.": (evaluate_trend("the bias", "bias"),),
        "The bias grows because the errors become more confident.": (
            evaluate_trend("the wrong class's probability among errors", "error_probability", "error"),
            evaluate_trend("the bias among errors", "error_bias", "error"),
        ),
        "Under FGSM the variance grows with the step size.": (evaluate_trend("the variance", "variance"),),
        "A higher dropout rate gives a higher variance on clean digits.": (
            evaluate_condition("Its slope over three dropout rates is above 0", slope, "+.3f", above=0),
        ),
    }
    return (Claim(text, LOCATION, data, "fig-adversarial-single", c) for text, c in conditions.items())


def _evaluate_detection_claim(table: pd.DataFrame, data: str) -> Claim:
    def evaluate_auroc(step: float, margin: float) -> Condition:
        rows = select_rows(table[table["size"] == step], "single")
        auroc = estimate_ratio(rows, rows.variance_auroc, rows["count"])
        rule = f"At a step of {step:g}, its AUROC is above {0.5 + margin:g}"
        return evaluate_condition(rule, auroc, ".3f", above=0.5 + margin)

    def evaluate_control(step: float) -> Condition:
        rows = table[table["size"] == step]
        signs = np.where(rows.source == "attack", 1, -1)
        gain = estimate_ratio(rows, signs * rows.variance_auroc, rows["count"] / 2)
        rule = "Control: that AUROC minus the AUROC for noise of the same norm is above 0"
        return evaluate_condition(rule, gain, "+.3f", above=0)

    conditions = (
        vary_thresholds(evaluate_auroc, step=REFERENCE_STEP, margin=0.2),
        vary_thresholds(evaluate_control, step=REFERENCE_STEP),
    )
    return Claim(
        "The variance can detect FGSM examples.", "Section 4.2", data, "adversarial-detection", conditions
    )


def _evaluate_iterated_claims(table: pd.DataFrame, data: str) -> Iterator[Claim]:
    size = table["size"]
    last, peak = size.max(), table.groupby("size").variance.sum().idxmax()
    trend = vary_thresholds(
        lambda iterations: evaluate_condition(
            f"Over up to {iterations:g} iterations, its slope per iteration is below 0",
            estimate_slope(table[size <= iterations], "size", "correct"),
            "+.4f",
            below=0,
        ),
        iterations=last / 2,
    )
    note = "The caption has the bias falling too, an error that the {ref}`errata <differences>` list"
    statement = "Under the iterated attack the accuracy falls."
    yield Claim(statement, LOCATION, data, "fig-adversarial-iterated", (trend,), note)

    rise, fall = (estimate_ratio_of_means(table, "variance", size == n, size == 0) for n in (peak, last))
    conditions = (
        evaluate_condition(
            f"After {peak:g} iterations, its ratio to the clean level is above 1", rise, ".1f", above=1
        ),
        evaluate_condition(f"After {last:g}, the ratio is below 1", fall, ".1e", below=1),
    )
    note = "The size of the fall depends on the number of draws"
    statement = "Under the iterated attack the variance rises, then falls below the clean level."
    yield Claim(statement, LOCATION, data, "fig-adversarial-iterated", conditions, note)

    final, undetected = table[size == last], find_undetected_iterations(table)
    detection = vary_thresholds(
        lambda false_positive_rate: evaluate_condition(
            f"At a false positive rate of {false_positive_rate:.0%}, a two-sided detector flags most digits "
            f"after {last:g} iterations",
            estimate_proportion(final, final[f"two_sided_{false_positive_rate:g}"], final["count"]),
            ".0%",
            above=0.5,
        ),
        false_positive_rate=FALSE_POSITIVE_RATE,
    )
    note = f"It misses most from {undetected[0]} to {undetected[-1]} iterations" if undetected else ""
    statement = "An exceptionally low variance is suspicious too (offered as a possibility)."
    yield Claim(statement, "Section 4.2", data, "fig-adversarial-blind", (detection,), note)
