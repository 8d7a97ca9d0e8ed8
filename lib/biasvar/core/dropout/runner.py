"""Run forward passes of a model in chosen modes. Each pass starts from the state that the caller gave."""

import inspect
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from biasvar.core.dropout.dispatch import Interceptor
from biasvar.core.dropout.effects import EffectCounts, TracingInterceptor
from biasvar.core.dropout.generators import ExternalGenerators
from biasvar.core.dropout.masks import MaskSource
from biasvar.core.dropout.model_state import ModelState
from biasvar.core.dropout.monitors import TrainingFlagMonitor, start_call_monitor, stop_monitors
from biasvar.core.graph.nodes import Value
from biasvar.core.graph.operators import find_tensors
from biasvar.core.graph.torch_compat import count_dispatch_modes, pop_dispatch_modes, push_dispatch_mode
from biasvar.core.inputs import Batch


@dataclass
class Trace:
    """What one traced pass did. If the model or the output selector raised, `error` holds the exception."""

    interceptor: TracingInterceptor
    flag_read_counts: Counter[nn.Module]
    effects: EffectCounts = field(default_factory=Counter)
    # The tensors that the model returned, or None if it raised.
    outputs: list[Tensor] | None = None
    prediction: Tensor | None = None
    result: Value | None = None
    error: Exception | None = None
    modifies_tensors: bool = False
    reads_grad_mode: bool = False

    @property
    def invalid_reason(self) -> str | None:
        """Why the traced graph cannot replace the model's own forward pass, if it cannot."""
        if self.interceptor.used_generators:
            return "the model uses a Python, NumPy or explicit torch generator"
        return self.interceptor.tracer.invalid_reason

    def release_outputs(self) -> None:
        """Free the tensors that the graph does not need. It needs `prediction` only if that is constant."""
        self.outputs, self.prediction = None, None if self.result else self.prediction


class ModelRunner:
    def __init__(
        self, model: nn.Module, select_output: Callable[[Any], Tensor], device: torch.device
    ) -> None:
        self.model, self.select_output = model, select_output
        self.names = {module: name for name, module in model.named_modules()}
        self._names_by_id = {id(module): name for module, name in self.names.items()}
        # The second state, if present, follows the side effects of the model's own `train` methods.
        self._states = [ModelState(model)]
        self.device = self._states[0].tensors[0].device if self._states[0].tensors else device
        self.generators = ExternalGenerators()
        self.use_channels_last = True
        # The modules that `model.train()` leaves in evaluation mode.
        self.frozen_modules: set[nn.Module] = set()
        # The modules whose overridden `train` must be called, because it changes more than the modes.
        self.stateful_train_modules: list[nn.Module] = []

    def inspect_train_methods(self) -> None:
        """Set `frozen_modules` and `stateful_train_modules`."""
        overriding = [m for m in self.names if type(m).train is not nn.Module.train or "train" in vars(m)]
        if not overriding or not all(_accepts_mode(module.train) for module in overriding):
            return
        state = self._states[0]
        # An exported program raises NotImplementedError, and a `train` without parameters TypeError.
        for set_mode in (self.model.eval, self.model.train):
            with suppress(NotImplementedError, TypeError):
                self._call_intercepted(set_mode, Interceptor(MaskSource(0, self.device)))
                if set_mode == self.model.train:
                    self.frozen_modules = {module for module in self.names if not module.training}
            evaluating = {module for module in self.names if not module.training}
            state.set_training_modules(self.names.keys() - evaluating)
            if state.has_modified_attributes() or state.has_modified_tensors():
                self.stateful_train_modules = overriding

    def set_training_modules(self, modules: set[nn.Module]) -> None:
        """Put exactly `modules` in training mode."""
        if self.stateful_train_modules:
            self.restore()
            with suppress(TypeError):
                self._call_intercepted(
                    lambda: self._call_train_methods(modules), Interceptor(MaskSource(0, self.device))
                )
            self._states.append(ModelState(self.model))
        self._states[-1].set_training_modules(modules)

    def predict(self, batch: Batch, interceptor: Interceptor) -> Tensor:
        """A copy of the prediction, since the model may reuse its memory in the next pass."""
        self._states[-1].restore()
        call = batch.bind_model(self.model, self.device)
        return self._call_intercepted(lambda: self.select_output(call()), interceptor).clone()

    def trace(
        self,
        batch: Batch,
        interceptor: TracingInterceptor,
        declared_names: set[str],
        keep_state: bool = False,
    ) -> Trace:
        """Run a monitored pass. With `keep_state`, it starts from the state that the previous pass left."""
        if not keep_state:
            self._states[-1].restore()
        call, flag_monitor = batch.bind_model(self.model, self.device), TrainingFlagMonitor()
        trace = Trace(interceptor, flag_monitor.read_counts)

        def record_grad_mode_read() -> None:
            trace.reads_grad_mode = True

        def run_monitored() -> Tensor:
            flag_monitor.start()
            start_call_monitor(interceptor.record_generator_use, record_grad_mode_read)
            returned = call()
            trace.outputs = find_tensors(returned) or find_tensors(getattr(returned, "__dict__", None))
            return self.select_output(returned)

        interceptor.use_channels_last = self.use_channels_last
        try:
            prediction = self._call_intercepted(run_monitored, interceptor, [call.args, call.keywords])
            trace.prediction, trace.result = prediction.clone(), interceptor.tracer.get_value(prediction)
        except Exception as error:
            trace.error = error
        finally:
            stop_monitors()
            self.generators.restore()
        results = (
            [value for node in interceptor.tracer.nodes for value in node.outputs]
            if trace.error
            else [trace.result]
        )
        trace.effects = interceptor.count_effects([value for value in results if value], declared_names)
        trace.modifies_tensors = self._states[-1].has_modified_tensors()
        return trace

    def restore(self) -> None:
        """Return the model and its generators to the caller's state. It is idempotent."""
        stop_monitors()
        self.generators.restore()
        for state in reversed(self._states):
            state.restore()
        del self._states[1:]
        self._states[0].set_training_modules(self._states[0].initial_training_modules)

    def _call_train_methods(self, training_modules: set[nn.Module]) -> None:
        self.model.eval()
        for module in self.stateful_train_modules:
            module.train(module in training_modules)

    def _call_intercepted(
        self, function: Callable[[], Any], interceptor: Interceptor, inputs: Any = ()
    ) -> Any:
        interceptor.state, interceptor.generators = self._states[-1], self.generators
        interceptor.module_names = self._names_by_id
        interceptor.start_pass(inputs)
        mode_count = count_dispatch_modes()
        try:
            push_dispatch_mode(interceptor)
            return function()
        finally:
            pop_dispatch_modes(mode_count)


def _accepts_mode(train: Callable[..., Any]) -> bool:
    """Whether `train` sets the mode, and is not a training loop of the same name."""
    first = next(iter(inspect.signature(train).parameters.values()), None)
    return not first or first.name == "mode" or first.default is True or first.kind is first.VAR_POSITIONAL
