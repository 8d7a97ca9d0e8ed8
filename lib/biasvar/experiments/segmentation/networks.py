"""The frames and the trained networks of a run."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from biasvar.datasets.camvid import CHECKSUMS, Scenes, load_camvid
from biasvar.datasets.streets import generate_streets
from biasvar.experiments.segmentation.config import LIVE_RECIPES, Variant, get_study
from biasvar.experiments.segmentation.training import (
    PretrainedRecipe,
    Recipe,
    compute_class_weights,
    train_segnet,
)
from biasvar.harness import store
from biasvar.harness.run import Run
from biasvar.models.segnet import BayesianSegNet


def load_test_scenes(run: Run, indices: Sequence[int] | None = None) -> Scenes:
    """The test frames at `indices`, by default all of them."""
    study = get_study(run)
    indices = range(study.test_size) if indices is None else indices
    if invalid := [index for index in indices if not 0 <= index < study.test_size]:
        raise ValueError(f"test frame indices must be in [0, {study.test_size - 1}]; got {invalid[0]}")
    if run.profile == "builtin":
        return generate_streets(study.sizes[-1] + index for index in indices)
    return load_camvid("test", indices)


def load_training_scenes(run: Run, size: int, seed: int = 0) -> Scenes:
    """The extended training set, the standard one, or a random subset. One seed's subsets are nested."""
    _, standard_size, extended_size = get_study(run).sizes
    if size != extended_size and not 0 < size <= standard_size:
        raise ValueError(f"size must be in [1, {standard_size}] or {extended_size}; got {size}")
    order = torch.randperm(standard_size, generator=torch.Generator().manual_seed(seed))
    indices = sorted(order[:size].tolist())
    if run.profile == "builtin":
        return generate_streets([*indices, *range(standard_size, size)])
    scenes = load_camvid("train", indices)
    return scenes + load_camvid("val") if size == extended_size else scenes


def load_segnet(run: Run) -> BayesianSegNet:
    """The network that chapters run live, trained on the standard training set."""
    study, recipe = get_study(run), LIVE_RECIPES[run.profile]
    size = study.sizes[1]
    if recipe == study.recipe:
        return load_study_network(run, Variant(size), 0)
    return _load_or_train(run, f"{get_segnet_name(run)}-{size}", recipe, size, run.seed, tracked=True)


def get_segnet_name(run: Run) -> str:
    """The prefix of the files that hold or depend on the network of `load_segnet`."""
    return "segnet-vgg" if isinstance(LIVE_RECIPES[run.profile], PretrainedRecipe) else "segnet"


def load_study_network(run: Run, variant: Variant, replicate: int) -> BayesianSegNet:
    recipe = get_study(run).scale_recipe(variant.width)
    name = f"size{variant.size}-width{variant.width:g}-replicate{replicate}"
    return _load_or_train(run, name, recipe, variant.size, run.seed + replicate)


def get_data_settings(run: Run) -> dict[str, Any]:
    return {"data": "generated" if run.profile == "builtin" else CHECKSUMS}


def _load_or_train(
    run: Run, name: str, recipe: Recipe, size: int, seed: int, tracked: bool = False
) -> BayesianSegNet:
    def fit(model: BayesianSegNet, checkpoint: Path) -> None:
        # Every training set gets the standard set's class weights, so that only the data differs.
        standard_labels = load_training_scenes(run, get_study(run).sizes[1]).labels
        class_weights = compute_class_weights(standard_labels, recipe.balance)
        train_segnet(model, load_training_scenes(run, size, seed), class_weights, recipe, seed, checkpoint)

    settings = {"recipe": asdict(recipe), "frames": size} | get_data_settings(run)
    return store.load_or_train_network(
        run, f"segmentation/{name}", settings, recipe.build, fit, seed=seed, tracked=tracked
    )
