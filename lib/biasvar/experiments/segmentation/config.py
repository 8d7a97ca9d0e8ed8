"""What each profile trains and evaluates."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from biasvar.experiments.segmentation.training import PretrainedRecipe, Recipe
from biasvar.harness.run import Run
from biasvar.harness.training import Schedule
from biasvar.models.segnet import FULL, Architecture, LightArchitecture

WIDE_FACTOR = 1.5


class Variant(NamedTuple):
    """A training set size, and the factor on the channel count of every layer."""

    size: int
    width: float = 1.0


@dataclass(frozen=True)
class Study:
    """A network, trained `replicate_count` times for each of `variants`.

    Attributes
    ----------
    sizes
        The frame counts of a subset of the training set, the standard set and the extended set.
    frame_draws, pixel_draws
        The draws behind the means over each frame, and behind the values at single pixels.
    pixel_step
        A frame is evaluated at the centre of each square with this odd side.
    """

    data_name: str
    network_name: str
    recipe: Recipe
    sizes: tuple[int, int, int] = (92, 367, 468)
    test_size: int = 233
    replicate_count: int = 3
    frame_draws: int = 20
    pixel_draws: int = 100
    pixel_step: int = 1

    @property
    def variants(self) -> tuple[Variant, Variant, Variant, Variant]:
        """The subset, the standard set, the extended set, and the wide network on the standard set."""
        subset, standard, extended = map(Variant, self.sizes)
        return subset, standard, extended, Variant(standard.size, WIDE_FACTOR)

    def scale_recipe(self, width: float) -> Recipe:
        architecture = self.recipe.architecture
        blocks = tuple(tuple(round(width * count) for count in block) for block in architecture.blocks)
        return replace(self.recipe, architecture=replace(architecture, blocks=blocks))


def _build_schedule(
    steps: int, rate: float, warmup: int, batch_size: int = 6, bfloat16: bool = True
) -> Schedule:
    return Schedule(steps, batch_size, rate, weight_decay=0.05, anneal=True, warmup=warmup, bfloat16=bfloat16)


TOY = Architecture(((16,), (24,), (32,)), central=1, stride=4)
SMALL = Architecture(((32,), (48,), (64,), (96,)), central=2, stride=6)
LIGHT = LightArchitecture((*FULL.blocks[:3], (256, 256), (256, 256)), central=3, stride=2)

STUDIES = {
    "builtin": Study(
        "generated street scenes",
        "toy Bayesian SegNet",
        Recipe(TOY, _build_schedule(40, 1e-2, 5, bfloat16=False), (16, 20)),
        sizes=(12, 60, 80),
        test_size=30,
        replicate_count=2,
        frame_draws=3,
        pixel_draws=10,
    ),
    "book": Study(
        "CamVid",
        "small Bayesian SegNet",
        Recipe(SMALL, _build_schedule(2_000, 1e-2, 100), (40, 48)),
        frame_draws=10,
        pixel_step=5,
    ),
    "paper": Study(
        "CamVid", "Bayesian SegNet", PretrainedRecipe(FULL, _build_schedule(2_500, 2e-3, 125, 8), (256, 320))
    ),
}

# The one network that chapters run live.
LIVE_RECIPES = {
    "builtin": Recipe(TOY, _build_schedule(300, 1e-2, 10, bfloat16=False), (20, 24)),
    "book": PretrainedRecipe(LIGHT, _build_schedule(6_400, 3e-3, 100, 4), (128, 160), frozen_block_count=3),
    "paper": STUDIES["paper"].recipe,
}


def get_study(run: Run) -> Study:
    return STUDIES[run.profile]
