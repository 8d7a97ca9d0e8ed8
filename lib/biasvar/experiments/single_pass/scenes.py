"""The head against the sampler on SegNet: accuracy and time."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from biasvar import decompose, mc_dropout
from biasvar.datasets.camvid import UNLABELLED, Scenes
from biasvar.experiments import segmentation
from biasvar.experiments.segmentation.config import LIVE_RECIPES
from biasvar.experiments.segmentation.evaluation import decompose_frame
from biasvar.experiments.segmentation.networks import get_data_settings, get_segnet_name
from biasvar.experiments.single_pass import distillation
from biasvar.experiments.single_pass.configs import BASELINE_DRAWS, CONFIGS, get_shared_settings
from biasvar.experiments.single_pass.metrics import (
    DETERMINISTIC,
    SAMPLED,
    SINGLE,
    compare_terms,
    extract_terms,
)
from biasvar.harness import store
from biasvar.harness.run import Run
from biasvar.harness.timing import measure_cpu_times
from biasvar.models import variance_head
from biasvar.models.segnet import BayesianSegNet

SEGNET, SOFTMAX_BASELINE = "SegNet", "softmax baseline"
# Every fifth pixel of every fifth row: 5 is coprime with the stride of the network's grid.
LATTICE = (..., slice(2, None, 5), slice(2, None, 5))
TRAINING_FRAME_RATIO = 6


def load_accuracy_table(run: Run) -> pd.DataFrame:
    """As `classifiers.load_accuracy_table`, over a lattice of pixels. Each test frame is a condition."""
    return store.load_or_compute_table(
        run, _get_name(run, "accuracy"), _get_settings(run), partial(_measure_accuracy, run)
    )


def load_timing_table(run: Run) -> pd.DataFrame:
    """CPU `seconds` for every pixel of one whole frame."""
    return store.load_or_compute_table(
        run, _get_name(run, "timing"), _get_settings(run), partial(_measure_times, run)
    )


def crop_randomly(scenes: Scenes, size: tuple[int, int], seed: int) -> Scenes:
    """A random crop of each scene."""
    generator, frames, labels = torch.Generator().manual_seed(seed), [], []
    for frame, label in zip(scenes.frames, scenes.labels, strict=True):
        top, left = (
            int(torch.randint(full_size - crop_size + 1, (), generator=generator))
            for full_size, crop_size in zip(label.shape, size, strict=True)
        )
        window = (..., slice(top, top + size[0]), slice(left, left + size[1]))
        frames.append(frame[window])
        labels.append(label[window])
    return Scenes(torch.stack(frames), torch.stack(labels))


def _get_name(run: Run, suffix: str) -> str:
    return f"single-pass/{get_segnet_name(run)}-{suffix}"


def _get_settings(run: Run) -> dict[str, Any]:
    recipe = asdict(LIVE_RECIPES[run.profile])
    settings = {
        "segnet": recipe,
        "head": [variance_head.WIDTH, distillation.TEACHER_DRAWS, TRAINING_FRAME_RATIO],
    }
    return get_shared_settings(run) | get_data_settings(run) | settings


def _prepare_input(frames: Tensor, segnet: BayesianSegNet) -> Tensor:
    return frames.float().to(segnet.classifier.weight.device, memory_format=torch.channels_last)


def _load_estimator(run: Run, segnet: BayesianSegNet) -> Callable[[Tensor, Tensor], dict[str, Tensor]]:
    """A function from a frame and its labels to maps of the variance and the bias."""
    config, device = CONFIGS[run.profile], segnet.classifier.weight.device

    def fit(model: variance_head.VarianceHead, _: object) -> None:
        training_scenes = segmentation.load_training_scenes(run, TRAINING_FRAME_RATIO * config.frame_count)
        frames = _prepare_input(crop_randomly(training_scenes, config.crop, run.seed).frames, segnet)
        distillation.distill_head(model.to(device), segnet, frames, config.steps, run.seed)

    model = store.load_or_train_network(
        run,
        _get_name(run, "head"),
        _get_settings(run),
        partial(variance_head.VarianceHead, segnet),
        fit,
        seed=run.seed,
    )
    model, extractor = model.to(device), variance_head.FeatureExtractor(segnet)

    @torch.no_grad()
    def estimate(frame: Tensor, labels: Tensor) -> dict[str, Tensor]:
        log_mixture, log_variance = model(extractor(_prepare_input(frame[None], segnet)), tuple(labels.shape))
        # log1p of the complement avoids cancellation in a bias close to 0.
        top_class_nll = -(-variance_head.compute_log_complement(log_mixture).exp()).log1p()
        classes = labels[None].long().to(device)
        label_nll = -log_mixture.gather(1, classes.clamp(max=UNLABELLED - 1)[:, None])[:, 0]
        bias = top_class_nll.where(log_mixture.argmax(1) == classes, label_nll).masked_fill(
            classes == UNLABELLED, torch.nan
        )
        return {"variance": log_variance.exp(), "bias": bias}

    return estimate


def _load_test_scenes(run: Run) -> Scenes:
    count, total = CONFIGS[run.profile].frame_count, segmentation.get_study(run).test_size
    return segmentation.load_test_scenes(run, [total * (2 * i + 1) // (2 * count) for i in range(count)])


def _get_draw_counts(run: Run) -> list[int]:
    return [draws for draws in CONFIGS[run.profile].draws if draws <= BASELINE_DRAWS]


def _measure_accuracy(run: Run) -> pd.DataFrame:
    config, segnet = CONFIGS[run.profile], segmentation.load_segnet(run)
    estimate = _load_estimator(run, segnet)
    scenes = crop_randomly(_load_test_scenes(run), config.crop, run.seed)
    results: dict[tuple[str, int], list[dict[str, Tensor]]] = defaultdict(list)
    for index, (frame, labels) in enumerate(zip(scenes.frames, scenes.labels, strict=True)):
        for draws in (*_get_draw_counts(run), config.reference_draws):
            seed = run.seed + 2 * index + (draws == config.reference_draws)
            d = mc_dropout(
                segnet,
                _prepare_input(frame[None], segnet),
                labels[None][LATTICE].long(),
                draws=draws,
                seed=seed,
                ignore_index=UNLABELLED,
                output=lambda logits: logits[LATTICE],
            )
            results[SAMPLED, draws].append(extract_terms(d))
        results[SINGLE, 0].append({t: v[LATTICE].flatten().cpu() for t, v in estimate(frame, labels).items()})
        with torch.no_grad():
            logits = segnet(_prepare_input(frame[None], segnet))[LATTICE]
        deterministic = decompose(logits=logits[None], target=labels[None][LATTICE], ignore_index=UNLABELLED)
        results[SOFTMAX_BASELINE, 0].append(
            extract_terms(deterministic)
            | {"variance": variance_head.compute_log_complement(logits).exp().flatten().cpu()}
        )

    pixels = len(results[SINGLE, 0][0]["variance"])
    slices = {f"frame {i}": slice(i * pixels, (i + 1) * pixels) for i in range(len(scenes))}
    joined = {
        key: {t: torch.cat([terms[t] for terms in maps]) for t in maps[0]} for key, maps in results.items()
    }
    reference = joined.pop((SAMPLED, config.reference_draws))
    return pd.DataFrame(
        row
        for (method, draws), terms in joined.items()
        for row in compare_terms(terms, reference, slices, method=method, draws=draws)
    )


def _measure_times(run: Run) -> pd.DataFrame:
    segnet, scenes = segmentation.load_segnet(run).cpu(), _load_test_scenes(run)
    frame, labels = scenes.frames[0], scenes.labels[0]
    calls: dict[tuple[str, int], Callable[[], object]] = {
        (DETERMINISTIC, 0): partial(segnet, _prepare_input(frame[None], segnet)),
        (SINGLE, 0): partial(_load_estimator(run, segnet), frame, labels),
        **{
            (SAMPLED, n): partial(decompose_frame, segnet, frame, labels, n, 0) for n in _get_draw_counts(run)
        },
    }
    times = measure_cpu_times(calls, CONFIGS[run.profile].repeats)
    return pd.DataFrame(
        [(*key, seconds) for key, seconds in times.items()], columns=["method", "draws", "seconds"]
    )
