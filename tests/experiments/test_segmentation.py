from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from biasvar.datasets.camvid import UNLABELLED
from biasvar.experiments import segmentation
from biasvar.experiments.segmentation import evaluation, findings, networks, tables, training
from biasvar.experiments.segmentation.config import LIVE_RECIPES, STUDIES, Variant
from biasvar.harness import training as training_loop
from biasvar.harness.run import Run
from biasvar.models import vgg
from biasvar.models.segnet import FULL

CHAPTER = Path(__file__).parents[2] / "chapters/segmentation.ipynb"
BUILTIN = Run("builtin")


def shorten_recipe(recipe, steps, **changes):
    return replace(recipe, schedule=replace(recipe.schedule, steps=steps, batch_size=2), **changes)


@pytest.fixture
def small_study(monkeypatch):
    study = STUDIES["builtin"]
    study = replace(
        study, recipe=shorten_recipe(study.recipe, 6), sizes=(2, 4, 6), test_size=4, pixel_draws=3
    )
    monkeypatch.setitem(STUDIES, "builtin", study)
    monkeypatch.setattr(tables, "GROUP_LENGTH", 2)
    return study


@given(st.integers(0, 2**31))
def test_sample_crop_aligns_labels_with_pixels(seed):
    ramp = torch.arange(120, dtype=torch.uint8) + torch.arange(90, dtype=torch.uint8)[:, None]
    torch.manual_seed(seed)
    frame, labels = training.sample_crop(ramp.expand(3, 90, 120), ramp, (16, 20), stride=4)
    assert (torch.nn.functional.avg_pool2d(frame.float(), 4) - labels).abs().max() < 2


def test_class_weights_are_inverse_frequencies_and_zero_for_absent_classes():
    labels = torch.tensor([0] * 16 + [1] * 4 + [2] + [UNLABELLED] * 50, dtype=torch.uint8)
    assert training.compute_class_weights(labels, 1).tolist() == [0.25, 1, 4] + [0] * 8
    assert training.compute_class_weights(labels, 0.5)[:3].tolist() == [0.5, 1, 2]


def test_every_training_set_has_the_same_class_weights(small_study, monkeypatch):
    weights = []
    monkeypatch.setattr(
        networks, "train_segnet", lambda model, scenes, w, *_: weights.append(tuple(w.tolist()))
    )
    for variant in small_study.variants:
        networks.load_study_network(BUILTIN, variant, 0)
    assert len(weights) == 4
    assert len(set(weights)) == 1


def test_training_sets_are_nested_and_disjoint_from_test_set():
    sizes = STUDIES["builtin"].sizes
    training_sets = [segmentation.load_training_scenes(BUILTIN, size, seed=3) for size in sizes]
    *nested, test_set = (
        {frame.numpy().tobytes() for frame in scenes.frames}
        for scenes in [*training_sets, segmentation.load_test_scenes(BUILTIN)]
    )
    assert tuple(map(len, nested)) == sizes
    assert nested[0] < nested[1] < nested[2]
    assert not nested[2] & test_set


def test_invalid_index_and_size_raise():
    with pytest.raises(ValueError, match=r"\[0, 232\]; got 233"):
        segmentation.load_test_scenes(Run(), [233])
    with pytest.raises(ValueError, match=r"\[1, 367\] or 468; got 400"):
        segmentation.load_training_scenes(Run(), 400)


def test_interrupted_training_resumes_to_same_weights(small_study, monkeypatch, tmp_path):
    expected = networks.load_study_network(BUILTIN, Variant(4), 0).state_dict()
    monkeypatch.setenv("BIASVAR_RUNS", str(tmp_path / "second"))
    monkeypatch.setattr(training_loop, "CHECKPOINT_SECONDS", 0)
    jitter_colors, calls = training.jitter_colors, []

    def interrupt_once(frames):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return jitter_colors(frames)

    monkeypatch.setattr(training, "jitter_colors", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        networks.load_study_network(BUILTIN, Variant(4), 0)
    resumed = networks.load_study_network(BUILTIN, Variant(4), 0).state_dict()
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
    assert len(calls) == small_study.recipe.schedule.steps + 1


def test_frame_table_matches_pixelwise_computation(small_study):
    rows = findings.select_frames(segmentation.load_frame_table(BUILTIN), Variant(4))
    scenes, bias_means = segmentation.load_test_scenes(BUILTIN), []
    is_labelled = scenes.labels != UNLABELLED
    for replicate, replicate_rows in rows.groupby("replicate"):
        model, maps = networks.load_study_network(BUILTIN, Variant(4), replicate), []
        for index, (frame, labels) in enumerate(zip(scenes.frames, scenes.labels, strict=True)):
            seed = tables.get_mask_seed(BUILTIN, replicate, index)
            maps.append(evaluation.extract_maps(evaluation.decompose_frame(model, frame, labels, 3, seed)))
        prediction, bias = (torch.stack([m[name] for m in maps]) for name in ("prediction", "bias"))
        assert torch.equal(bias.isnan(), ~is_labelled)
        bias_means.append(bias[is_labelled].mean().item())
        pair = scenes.labels[is_labelled], prediction[is_labelled]
        expected = [metrics.accuracy_score(*pair), metrics.jaccard_score(*pair, average="macro")]
        assert (findings.compute_scores(replicate_rows) / 100).tolist() == pytest.approx(expected)
    assert findings.estimate_term(rows, "bias").value == pytest.approx(np.mean(bias_means))


def test_pixel_table_pairs_networks_and_matches_geometric_loss(small_study):
    pixels = segmentation.load_pixel_table(BUILTIN)
    assert pixels.groupby(["size", "replicate"]).size().tolist() == [2 * tables.PIXELS_PER_FRAME] * 4
    np.testing.assert_allclose(pixels.geometric_loss, pixels.bias, rtol=1e-4)


def test_change_and_trend_recover_known_effect():
    base = pd.DataFrame(
        {"group": range(50), "variance": np.geomspace(0.01, 1, 50), "width": 1, "split": "test"}
    )
    frames = pd.concat(
        base.assign(size=size, replicate=replicate, variance=(1 + replicate) * base.variance / size**0.5)
        for size in (1, 4, 16)
        for replicate in range(2)
    )
    change = findings.estimate_change(frames, "variance", Variant(1), Variant(4))
    assert (change.low, change.value, change.high) == pytest.approx((-50, -50, -50))
    trend = findings.estimate_trend(frames, "variance", (1, 4, 16))
    assert (trend.low, trend.value, trend.high) == pytest.approx((-0.5, -0.5, -0.5))


def test_stored_chapter_shows_no_camvid_frame():
    cells = [cell for cell in nbformat.read(CHAPTER, 4).cells if cell.cell_type == "code"]
    definition, use = (cell for cell in cells if "show_frames" in cell.source)
    parameters = {}
    exec(definition.source, parameters)
    assert "parameters" in definition.metadata.tags
    assert parameters["show_frames"] is False
    assert "if show_frames else None" in use.source


@pytest.mark.parametrize(("profile", "frozen_count"), [("paper", 0), ("book", 7)])
def test_pretrained_recipe_trains_all_but_frozen_convolutions(monkeypatch, profile, frozen_count):
    recipe = shorten_recipe(LIVE_RECIPES[profile], 1, crop=(64, 64))
    channels = [3, *(count for block in FULL.blocks for count in block)]
    torch.manual_seed(0)
    convolutions = [(torch.randn(n, m, 3, 3), torch.randn(n)) for m, n in pairwise(channels)]
    monkeypatch.setattr(vgg, "load_vgg16", lambda: convolutions)
    model, initial_weights = recipe.build(), []
    weights = [layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)]
    model.first.register_forward_pre_hook(lambda *_: initial_weights.extend(w.clone() for w in weights))
    training.train_segnet(model, segmentation.load_training_scenes(BUILTIN, 2), torch.ones(11), recipe, 0)
    is_unchanged = [torch.equal(*pair) for pair in zip(weights, initial_weights, strict=True)]
    assert is_unchanged == [index < frozen_count for index in range(len(weights))]
    assert torch.cosine_similarity(weights[0].flatten(1), convolutions[0][0].flatten(1)).min() > 0.999
