"""`mc_dropout` and `sample_logits`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from numbers import Integral
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution
from tqdm import tqdm

from biasvar.core.collectors import DecompositionCollector, DrawCollector
from biasvar.core.dropout.declarations import ModuleSelection
from biasvar.core.dropout.sampler import Sampler, SamplerOptions, run_sampler
from biasvar.core.ensembles import read_weights
from biasvar.core.loaders import as_loader, count_rows
from biasvar.core.outputs import OutputSelector
from biasvar.core.predictions import Kind
from biasvar.core.result import Decomposition

MAX_DRAW_COUNT = 10_000_000
SECONDS_BEFORE_PROGRESS = 3


def mc_dropout(
    model: nn.Module,
    x: Any,
    target: Any = None,
    *,
    draws: int = 100,
    seed: int = 0,
    batch_size: int | None = None,
    output: Callable[[Any], Any] | None = None,
    kind: Kind | None = None,
    class_dim: int | None = None,
    ignore_index: float | None = None,
    weights: Any = None,
    return_mixtures: bool = True,
    stochastic_modules: ModuleSelection = None,
    deterministic_modules: ModuleSelection = None,
    shared_masks: bool = True,
) -> Decomposition:
    """Decompose a model's loss over its dropout masks, without keeping the draws.

    Every form of dropout that the model applies in training is sampled, and nothing else of training mode.
    The model, the inputs and the random state are left as they were. No gradients are kept.
    See :ref:`your-own-model`.

    Parameters
    ----------
    model
        Any module, in either mode. It runs on its own device.
    x
        A tensor, array or DataFrame (batch first), a graph batch, a tuple or dict of them, or a Dataset
        or DataLoader that yields those or ``(inputs, labels)``. A dict's ``labels``, ``label`` or ``target``
        entry, or a graph's ``y``, is the default target. A Hugging Face model's labels are read as by its own
        loss. Batches of different lengths are padded with NaN.
    target, ignore_index, weights, class_dim, return_mixtures
        As for :func:`decompose`.
    draws
        How many masks to draw, up to ten million. A longer run begins with the draws of a shorter one.
    seed
        Fixes the masks. The CPU and a CUDA device draw different masks from the same seed.
    batch_size
        The most inputs that the model sees at once. By default it suits the size of the activations.
    output
        Selects the prediction from what the model returns. For regression, it returns a Normal, Poisson or
        Gamma from `torch.distributions`.
    kind
        What the prediction is: ``"logits"``, ``"probs"`` or ``"binary"`` (one logit a decision). By default
        logits, and outputs that all lie in [0, 1] are refused.
    stochastic_modules, deterministic_modules
        Submodules to sample as in training, or to keep in evaluation mode: instances, classes or qualified
        names. Each includes its own submodules, and the innermost selection wins. Modules in neither are
        sampled if they apply dropout. See :ref:`what-is-sampled`.
    shared_masks
        Whether one mask serves all inputs of a draw. False draws a mask for each input, which is slower per
        draw but gives a more precise mean over inputs.
    """
    _check_counts(draws, seed, batch_size)
    selector = OutputSelector(output, kind, class_dim)
    collector = DecompositionCollector(
        selector, draws, read_weights(weights, draws), ignore_index, return_mixtures
    )
    options = SamplerOptions(batch_size, stochastic_modules, deterministic_modules, shared_masks)
    sampled_modules = _sample(model, x, target, selector, draws, seed, options, collector)
    return collector.build_result(sampled_modules)


def sample_logits(
    model: nn.Module,
    x: Any,
    *,
    draws: int = 100,
    seed: int = 0,
    batch_size: int | None = None,
    output: Callable[[Any], Any] | None = None,
    kind: Kind | None = None,
    class_dim: int | None = None,
    stochastic_modules: ModuleSelection = None,
    deterministic_modules: ModuleSelection = None,
    shared_masks: bool = True,
) -> Tensor | Distribution:
    """The draws that :func:`mc_dropout` makes with the same arguments, kept: ``[draws, batch, ...]``.

    Each draw keeps the model's own axes. Probabilities come back as logits, and a regression model's
    predictions as one distribution. Either can go straight into :func:`decompose`.
    Batches of different lengths are padded with NaN.
    """
    _check_counts(draws, seed, batch_size)
    selector = OutputSelector(output, kind, class_dim)
    collector = DrawCollector(selector, draws)
    options = SamplerOptions(batch_size, stochastic_modules, deterministic_modules, shared_masks)
    _sample(model, x, None, selector, draws, seed, options, collector)
    return collector.build_result()


def _sample(
    model: nn.Module,
    x: Any,
    target: Any,
    selector: OutputSelector,
    draws: int,
    seed: int,
    options: SamplerOptions,
    collector: DecompositionCollector | DrawCollector,
) -> tuple[str, ...]:
    """Pass every block of draws to `collector`, and return the names of the sampled modules."""

    def collect_all(sampler: Sampler) -> tuple[str, ...]:
        selector.apply_problem_type(model, sampler.first_batch.target)
        total, done = count_rows(x) if as_loader(x) is not None else sampler.first_batch.row_count, 0
        bar: tqdm | None = None

        def report_progress(blocks: Iterator[Tensor], row_count: int) -> Iterator[Tensor]:
            nonlocal bar
            for block in blocks:
                # Setting up a bar would be a tenth of the time of a job that takes one block.
                if bar is None and (row_count, block.shape[0]) != (total, draws):
                    bar = stack.enter_context(_create_progress_bar(total and total * draws))
                if bar is not None:
                    bar.update(len(block) * row_count)
                yield block
                del block

        for partitioned in sampler.partition_batches():
            for rows in partitioned.partitions:
                row_count = rows.stop - rows.start
                blocks = report_progress(sampler.draw_blocks(partitioned, rows, draws, int(seed)), row_count)
                collector.add_blocks(partitioned.batch, rows, blocks, max((total or 0) - done, row_count))
                done += row_count
        return sampler.sampled_modules

    with ExitStack() as stack:
        return run_sampler(model, x, target, selector, options, collect_all)


def _create_progress_bar(total: int | None) -> tqdm:
    return tqdm(total=total, unit=" draws", unit_scale=True, delay=SECONDS_BEFORE_PROGRESS, leave=False)


def _check_counts(draws: int, seed: int, batch_size: int | None) -> None:
    if not isinstance(draws, Integral) or not 1 <= draws <= MAX_DRAW_COUNT:
        raise ValueError(f"draws must be an integer in [1, {MAX_DRAW_COUNT}]; got {draws!r}")
    if not isinstance(seed, Integral) or seed < 0:
        raise ValueError(f"seed must be a non-negative integer; got {seed!r}")
    check_batch_size(batch_size)


def check_batch_size(batch_size: int | None) -> None:
    if batch_size is not None and (not isinstance(batch_size, Integral) or batch_size < 1):
        raise ValueError(f"batch_size must be a positive integer; got {batch_size!r}")
