"""Draw a model's predictions: from a traced graph where possible, and otherwise in a loop over draws."""

import copy
import logging
import threading
import traceback
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from biasvar.core.dropout.batching import BatchPlanner, PartitionedBatch
from biasvar.core.dropout.declarations import ModuleSelection, resolve_declarations
from biasvar.core.dropout.dispatch import Interceptor
from biasvar.core.dropout.effects import SAMPLED, TracingInterceptor
from biasvar.core.dropout.masks import MaskSource
from biasvar.core.dropout.modes import ModeResolver, create_ambiguity_error, is_close
from biasvar.core.dropout.runner import ModelRunner, Trace
from biasvar.core.graph.dropout_site import DropoutSite
from biasvar.core.graph.executor import Executor, GraphMismatchError, get_block_elements
from biasvar.core.graph.nodes import RandomCall
from biasvar.core.graph.operators import Operator
from biasvar.core.graph.passes import LINEAR_OPERATORS
from biasvar.core.graph.torch_compat import TorchSettings
from biasvar.core.inputs import Batch, read_inputs
from biasvar.core.loaders import as_loader
from biasvar.core.outputs import OutputSelector

logger = logging.getLogger("biasvar")

NO_DROPOUT = (
    "no dropout with p > 0 reaches this model's prediction, so every draw would be the same. "
    "For an ensemble of models, stack their logits and call decompose."
)
NO_GRADIENTS = (
    "A model cannot take gradients while it is being sampled. "
    "Run it in training mode once for each draw, and pass the predictions to decompose."
)
MAX_LOOP_BLOCK_SIZE = 32
MAX_PREFIX_ELEMENTS = 2**25
# Calls from different threads run one at a time, since they may share a model and the monitors.
_SAMPLING_LOCK = threading.RLock()


@dataclass(frozen=True)
class SamplerOptions:
    """The keywords of `mc_dropout` that control sampling."""

    batch_size: int | None = None
    stochastic_modules: ModuleSelection = None
    deterministic_modules: ModuleSelection = None
    shared_masks: bool = True


class DrawInterceptor(Interceptor):
    """The model's own forward pass under the masks of one draw.

    Draws that share `prefix_outputs` reuse the outputs of the linear layers before the first random number.
    """

    def __init__(self, source: MaskSource, draw: int, prefix_outputs: list[Tensor] | None) -> None:
        super().__init__(source, draw)
        self._prefix_outputs, self._layer_count = prefix_outputs, 0

    def run_operator(
        self, op: Operator, args: Any, kwargs: dict[str, Any], random_call: RandomCall | None = None
    ) -> Any:
        outputs = self._prefix_outputs
        if outputs is None or self.site_count or self.random_call_counts or op not in LINEAR_OPERATORS:
            return super().run_operator(op, args, kwargs, random_call)
        self._layer_count += 1
        if self._layer_count <= len(outputs):
            # The model may write to the output.
            return outputs[self._layer_count - 1].clone()
        output = super().run_operator(op, args, kwargs)
        if sum(map(Tensor.numel, [*outputs, output])) <= MAX_PREFIX_ELEMENTS:
            outputs.append(output.clone())
        else:
            self._prefix_outputs = None
        return output

    def apply_dropout(self, site: DropoutSite, inputs: Tensor, *attention_arguments: Any) -> Tensor:
        masks = self.source.draw_masks(site, range(self.draw, self.draw + 1))
        return site.apply_masks(masks, inputs, *attention_arguments)[0]


class Sampler:
    def __init__(
        self,
        runner: ModelRunner,
        selector: OutputSelector,
        options: SamplerOptions,
        first_batch: Batch,
        other_batches: Iterator[Batch],
    ) -> None:
        self.runner, self.selector, self.options = runner, selector, options
        self.first_batch, self._batches = first_batch, chain([first_batch], other_batches)
        runner.inspect_train_methods()
        selections = options.stochastic_modules, options.deterministic_modules
        self.resolver = ModeResolver(
            runner, resolve_declarations(runner.names, runner.frozen_modules, *selections)
        )
        self._sampled_names: set[str] = set()
        self._sampled_row_count = 0

    @property
    def sampled_modules(self) -> tuple[str, ...]:
        """The qualified names of the modules whose random numbers have reached a prediction so far."""
        return tuple(name for name in self.runner.names.values() if name in self._sampled_names)

    def partition_batches(self) -> Iterator[PartitionedBatch]:
        return BatchPlanner(self.resolver, self.options.batch_size).partition_batches(self._batches)

    def draw_blocks(
        self, partitioned: PartitionedBatch, rows: slice, draw_count: int, seed: int
    ) -> Iterator[Tensor]:
        """The predictions for one partition, as tensors of shape ``[draws, rows, ...]``."""
        batch = partitioned.batch.select_rows(rows) if len(partitioned.partitions) > 1 else partitioned.batch
        if self.options.shared_masks:
            source = MaskSource(seed, self.runner.device, batch.row_count, partitioned.layout.shared_shapes)
        else:
            source = MaskSource(seed, self.runner.device, batch.row_count, stream=self._sampled_row_count)
        self._sampled_row_count += batch.row_count
        trace = self.resolver.trace_batch(batch)
        shape = self._get_prediction_shape(batch, trace)
        self._sampled_names.update(name for name, effect in trace.effects if effect in SAMPLED)
        is_last = partitioned.is_last and rows == partitioned.partitions[-1]
        is_first = True
        for block in self._generate_blocks(batch, trace, source, draw_count):
            if is_first:
                is_first = False
                if self._sampled_names:
                    self.selector.reject_probabilities(block, trace.interceptor.ends_in_sigmoid)
                elif is_last:
                    raise ValueError(NO_DROPOUT)
            yield block.reshape(len(block), *shape) if shape else block
            # Free each block before the next is computed.
            del block

    def is_traceable(self, batch: Batch) -> bool:
        """Whether a traced graph reproduces the model's own first draw on `batch`."""
        trace, source = self.resolver.trace_batch(batch), MaskSource(0, self.runner.device)
        return not trace.invalid_reason and bool(list(self._run_graph(batch, trace, source, 1)))

    def _get_prediction_shape(self, batch: Batch, trace: Trace) -> tuple[int, ...] | None:
        """The shape for a single input, if a `squeeze` in the model has removed its batch axis."""
        if batch.row_count == 1 and trace.prediction is not None and trace.prediction.shape[:1] != (1,):
            interceptor = TracingInterceptor(MaskSource(0, self.runner.device))
            pair_prediction = self.runner.trace(batch.select_rows([0, 0]), interceptor, set()).prediction
            if pair_prediction is not None and pair_prediction.shape[:1] == (2,):
                return (1, *pair_prediction.shape[1:])
        return None

    def _generate_blocks(
        self, batch: Batch, trace: Trace, source: MaskSource, draw_count: int
    ) -> Iterator[Tensor]:
        start, reason = 0, trace.invalid_reason
        # Shared masks imply that two passes have agreed. Otherwise a scalar may vary for an unseen reason.
        # A graph also refers to the model's tensors, so a pass that modifies them must be the last to run.
        if not reason and (trace.modifies_tensors or not source.shared_shapes):
            interceptor = TracingInterceptor(MaskSource(0, self.runner.device))
            repeat = self.runner.trace(batch, interceptor, self.resolver.declared_names)
            if not is_close(repeat.prediction, trace.prediction):
                reason = "two passes with the same random numbers differ"
                self._sampled_names = self._sampled_names or {""}
            else:
                trace.release_outputs()
                trace = repeat
            del repeat, interceptor
        trace.release_outputs()
        # What a valid graph treats as constant is also constant in draws that take another branch.
        has_constant_prefix = not reason and not trace.interceptor.tracer.has_untracked_tensors
        if not reason:
            start, reason = yield from self._run_graph(batch, trace, source, draw_count)
        if reason:
            logger.info("Running the model once for each draw from draw %d: %s", start, reason)
            yield from self._run_loop(
                batch, trace, source, range(start, draw_count), [] if has_constant_prefix else None
            )

    def _run_graph(
        self, batch: Batch, trace: Trace, source: MaskSource, draw_count: int
    ) -> Generator[Tensor, None, tuple[int, str | None]]:
        """Yield blocks, then return the completed draw count and any reason for stopping."""
        tracer, result = trace.interceptor.tracer, trace.result or trace.prediction
        assert result is not None
        executor = Executor(tracer.nodes, result, source, self.runner.device)
        for start in range(0, draw_count, executor.draws_per_block):
            try:
                block = executor.run_block(range(start, min(draw_count, start + executor.draws_per_block)))
            except GraphMismatchError as error:
                return start, str(error)
            # The graph treats a tensor from outside the dispatcher as a constant, but it may vary.
            needs_validation = not start and tracer.has_untracked_tensors
            if needs_validation and not is_close(block[0], self._predict_draw(batch, trace, source, 0)):
                return start, "the graph does not reproduce the model's first draw"
            yield block
            del block
        return draw_count, None

    def _run_loop(
        self,
        batch: Batch,
        trace: Trace,
        source: MaskSource,
        draws: range,
        prefix_outputs: list[Tensor] | None,
    ) -> Iterator[Tensor]:
        predictions, block_elements = [], get_block_elements(self.runner.device)
        for draw in draws:
            predictions.append(self._predict_draw(batch, trace, source, draw, prefix_outputs))
            is_full = (
                len(predictions) == MAX_LOOP_BLOCK_SIZE
                or len(predictions) * predictions[0].numel() >= block_elements
            )
            if is_full or draw == draws[-1]:
                self.runner.generators.restore()
                yield torch.stack(predictions) if len(predictions) > 1 else predictions[0][None]
                predictions = []

    def _predict_draw(
        self,
        batch: Batch,
        trace: Trace,
        source: MaskSource,
        draw: int,
        prefix_outputs: list[Tensor] | None = None,
    ) -> Tensor:
        interceptor = DrawInterceptor(source, draw, prefix_outputs)
        interceptor.generators = self.runner.generators
        for generator in trace.interceptor.used_generators:
            interceptor.seed_generator(generator)
        prediction = self.runner.predict(batch, interceptor)
        for name in interceptor.random_call_counts.keys() - self.resolver.random_module_names:
            if (module := self.runner.model.get_submodule(name)).training:
                raise create_ambiguity_error(
                    module, name, "draws random numbers on a branch that only some draws take"
                )
        self._sampled_names |= interceptor.dropout_module_names - trace.interceptor.dropout_module_names
        return prediction


def run_sampler[Result](
    model: nn.Module,
    x: Any,
    target: Any,
    selector: OutputSelector,
    options: SamplerOptions,
    job: Callable[[Sampler], Result],
) -> Result:
    """Call `job` with a sampler for `model` on `x`, then restore the model and torch's settings.

    It is not a context manager, because an interrupt in `__enter__` or `__exit__` would skip the clean-up.
    """
    if (loader := as_loader(x)) is not None and loader.generator is None and not loader.num_workers:
        # A DataLoader draws a seed for its workers from the global generator, even if it has no workers.
        x = copy.copy(loader)
        x.generator = torch.Generator()
    batches = read_inputs(model, x, target)
    first_batch = next(batches)
    with _SAMPLING_LOCK:
        settings, runner = TorchSettings.capture(), ModelRunner(model, selector, first_batch.device)
        try:
            try:
                settings.apply_sampling_settings()
                return job(Sampler(runner, selector, options, first_batch, batches))
            except KeyboardInterrupt as interrupt:
                # Finalise the context managers that the interrupt left suspended, before resetting torch.
                traceback.clear_frames(interrupt.__traceback__)
                raise
            except (RuntimeError, TypeError, AttributeError) as error:
                _add_hint(error, first_batch)
                raise
            finally:
                settings.apply()
                runner.restore()
        except BaseException:
            # The exception may have interrupted the first attempt.
            settings.apply()
            runner.restore()
            raise


def _add_hint(error: Exception, batch: Batch) -> None:
    if "does not require grad" in str(error):
        error.add_note(NO_GRADIENTS)
    elif "dict" in str(error) and 0 not in batch.arguments:
        error.add_note(f"The model was given a dict, as its forward has no parameters {[*batch.arguments]}.")
