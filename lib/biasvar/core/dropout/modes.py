"""Decide which modules run in training mode, from traced passes on the batch that is being sampled.

Only modules whose ``training`` flag is read by code outside torch's own layers need a decision. Each is
compared with a baseline pass in which it is in evaluation mode:

- if training mode adds dropout and nothing else, or nothing at all, it runs in training mode;
- if training mode changes the prediction but adds no dropout, it runs in evaluation mode;
- otherwise the intent is unknown, and `AmbiguousModuleError` asks the caller to declare it.
"""

from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from biasvar.core.dropout.declarations import (
    DROPOUT_LAYERS,
    EVALUATION_LAYERS,
    Declarations,
    describe_module,
    get_class_name,
)
from biasvar.core.dropout.effects import SAMPLED, SOURCES, Effect, TracingInterceptor
from biasvar.core.dropout.masks import MaskSource
from biasvar.core.dropout.runner import ModelRunner, Trace
from biasvar.core.inputs import Batch

DROPOUT_EFFECTS = {Effect.DROPOUT, Effect.DECLARED, Effect.MASK}
# Each dropout among these returns its expected value in a traced pass.
VERIFIABLE_EFFECTS = {Effect.DROPOUT, Effect.INACTIVE_DROPOUT, Effect.BERNOULLI, Effect.SCALE}


class AmbiguousModuleError(ValueError):
    """The sampler cannot tell whether a module's training mode should be sampled."""


def create_ambiguity_error(module: nn.Module, name: str, behavior: str) -> AmbiguousModuleError:
    has_dropout_layers = any(isinstance(child, DROPOUT_LAYERS) for child in list(module.modules())[1:])
    hint = " To keep sampling its dropout layers, list those in stochastic_modules." * has_dropout_layers
    return AmbiguousModuleError(
        f"{describe_module(module, name)} {behavior}. List it in stochastic_modules to sample it as in "
        f"training, or in deterministic_modules to keep it and its submodules in evaluation mode.{hint}"
    )


def is_close(actual: Tensor | None, expected: Tensor | None) -> bool:
    """Whether every element agrees to rounding error, relative to itself or to the median magnitude."""
    if actual is None or expected is None or actual.shape != expected.shape:
        return False
    if torch.equal(actual, expected):
        return True
    # CUDA may multiply float32 as TF32, which has the precision of float16.
    tolerance = 1e-3 if expected.is_cpu or expected.dtype == torch.float64 else 2e-2
    if expected.element_size() < 4 or torch.is_autocast_enabled("cuda" if expected.is_cuda else "cpu"):
        tolerance = 0.1
    actual, expected = actual.float(), expected.float()
    magnitudes = expected.flatten()[:: expected.numel() // 10_000 * 2 + 1].abs()
    median = magnitudes.where(magnitudes.isfinite() & (magnitudes > 0), torch.nan).nanmedian().nan_to_num()
    is_near = (actual - expected).abs() <= tolerance * (expected.abs().nan_to_num(posinf=0) + median)
    return bool((is_near | (actual == expected) | (actual.isnan() & expected.isnan())).all())


class ModeResolver:
    def __init__(self, runner: ModelRunner, declarations: Declarations) -> None:
        self.runner, self.declarations = runner, declarations
        self.declared_names = {runner.names[module] for module in declarations.stochastic}
        # The modules in which a traced pass has used random numbers.
        self.random_module_names = set(self.declared_names)
        self._undeclared = runner.names.keys() - declarations.stochastic - declarations.deterministic
        self._default_modules = {m for m in self._undeclared if not isinstance(m, EVALUATION_LAYERS)}
        # TorchScript reads the flag in C++, and a `train` method can copy it to another attribute.
        scripted = [module for module in runner.names if isinstance(module, torch.jit.ScriptModule)]
        self._hidden_readers = {*scripted, *runner.stateful_train_modules}

    def trace_batch(
        self, batch: Batch, interceptor_type: type[TracingInterceptor] = TracingInterceptor
    ) -> Trace:
        """Set the modes in which `batch` is sampled, and return a trace in those modes."""
        modules = self._default_modules
        trace = self.run_pass(batch, modules, interceptor_type(MaskSource(0, self.runner.device)))
        if trace.error or self._get_readers(trace):
            reusable = trace if interceptor_type is TracingInterceptor else self.run_pass(batch, modules)
            modules, trace = self._resolve_modes(batch, reusable)
            self.runner.set_training_modules(modules | self.declarations.stochastic)
            if interceptor_type is not TracingInterceptor:
                trace = self.run_pass(batch, modules, interceptor_type(MaskSource(0, self.runner.device)))
        if trace.error:
            raise trace.error
        if trace.reads_grad_mode:
            self._check_grad_mode(batch, modules, trace)
        if any(effect in SOURCES for _, effect in trace.effects):
            self._check_repeatability(batch, modules, trace)
        return trace

    def run_pass(
        self, batch: Batch, modules: set[nn.Module], interceptor: TracingInterceptor | None = None
    ) -> Trace:
        """Trace with `modules` and the declared stochastic modules in training mode."""
        self.runner.set_training_modules(modules | self.declarations.stochastic)
        interceptor = interceptor or TracingInterceptor(MaskSource(0, self.runner.device))
        trace = self.runner.trace(batch, interceptor, self.declared_names)
        self.random_module_names.update(name for name, effect in trace.effects if effect in SAMPLED)
        self.random_module_names.update(interceptor.random_call_counts)
        return trace

    def _get_readers(self, trace: Trace) -> set[nn.Module]:
        return (trace.flag_read_counts.keys() | self._hidden_readers) & self._undeclared

    def _resolve_modes(self, batch: Batch, training_trace: Trace) -> tuple[set[nn.Module], Trace]:
        readers = self._get_readers(training_trace)
        enabled: set[nn.Module] = {m for m in self._undeclared - readers if isinstance(m, DROPOUT_LAYERS)}
        decided: set[nn.Module] = set()
        while True:
            baseline = self.run_pass(batch, enabled)
            if baseline.error and self.runner.use_channels_last:
                self.runner.use_channels_last = False
                continue
            if baseline.error:
                raise baseline.error
            pending = self._get_readers(baseline) - decided
            if pending & enabled:
                enabled -= pending
                continue
            if not pending:
                # A module that no pass has reached yet runs in training mode if a draw reaches it.
                return enabled | (self._default_modules - decided), baseline
            comparison = ModeComparison(self, batch, enabled, baseline)
            is_first_trial = not decided and pending | readers <= self._default_modules
            if is_first_trial and comparison.adds_only_dropout(training_trace):
                return self._default_modules, training_trace
            group = [module for module in self.runner.names if module in pending]
            is_same_trial = is_first_trial and readers <= pending
            enabled = enabled | comparison.select_modules(group, training_trace if is_same_trial else None)
            decided |= pending

    def _check_grad_mode(self, batch: Batch, modules: set[nn.Module], trace: Trace) -> None:
        """Raise if the model applies dropout only with gradients enabled, which sampling would omit."""
        with torch.enable_grad():
            trial = self.run_pass(batch, modules)
        for name, effect in trial.effects - trace.effects:
            module = self.runner.model.get_submodule(name)
            if effect in SAMPLED and module not in self.declarations.deterministic:
                raise AmbiguousModuleError(
                    f"{describe_module(module, name)} is random only if torch.is_grad_enabled(), which is "
                    "false during sampling. Make it depend on self.training to sample it, or list it in "
                    "deterministic_modules to omit it."
                )

    def _check_repeatability(self, batch: Batch, modules: set[nn.Module], trace: Trace) -> None:
        """Raise if the model caches random numbers on its first call, which each draw would repeat."""
        self.run_pass(batch, modules)
        interceptor = TracingInterceptor(MaskSource(0, self.runner.device))
        second = self.runner.trace(batch, interceptor, self.declared_names, keep_state=True)
        for name, effect in () if second.error else trace.effects - second.effects:
            if effect in SOURCES:
                raise AmbiguousModuleError(
                    f"{describe_module(self.runner.model.get_submodule(name), name)} draws random numbers on "
                    "its first call and reuses them. Call the model once beforehand to fix them, or list the "
                    "module in stochastic_modules to redraw them for each draw."
                )


@dataclass
class ModeComparison:
    """Compares passes that have further modules in training mode with `baseline`, which has `enabled`."""

    resolver: ModeResolver
    batch: Batch
    enabled: set[nn.Module]
    baseline: Trace

    def select_modules(self, group: list[nn.Module], trial: Trace | None = None) -> set[nn.Module]:
        """The modules of `group` that must run in training mode."""
        names = self.resolver.runner.names
        trial = trial or self._run_trial(group)
        if self.adds_only_dropout(trial):
            return set(group)
        active_names = {name for name, _ in trial.effects - self.baseline.effects}
        by_activity, by_class = defaultdict(list), defaultdict(list)
        for module in group:
            by_activity[names[module] in active_names].append(module)
            by_class[get_class_name(module)].append(module)
        subgroups = list((by_activity if len(by_activity) > 1 else by_class).values())
        if len(subgroups) == 1 and (len(group) == 1 or not trial.error):
            verdict = self._classify_trial(group, trial)
            if isinstance(verdict, bool):
                return set(group) if verdict else set()
            if len(group) == 1:
                raise create_ambiguity_error(group[0], names[group[0]], verdict)
        subgroups = subgroups if len(subgroups) > 1 else [[module] for module in group]
        return set().union(*map(self.select_modules, subgroups))

    def adds_only_dropout(self, trial: Trace) -> bool:
        """Whether `trial` adds no other randomness and, in expectation, keeps the prediction."""
        is_verifiable = self._get_added_effects(trial) <= VERIFIABLE_EFFECTS
        return is_verifiable and is_close(trial.prediction, self.baseline.prediction)

    def _run_trial(self, group: list[nn.Module], forced_names: Container[str] = (), level: int = 0) -> Trace:
        interceptor = TracingInterceptor(MaskSource(0, self.resolver.runner.device), forced_names, level)
        return self.resolver.run_pass(self.batch, self.enabled.union(group), interceptor)

    def _get_added_effects(self, *trials: Trace) -> set[Effect]:
        return {effect for trial in trials for _, effect in trial.effects - self.baseline.effects}

    def _classify_trial(self, group: list[nn.Module], trial: Trace) -> bool | str:
        """Whether `group` runs in training mode, or a description of its ambiguous behaviour."""
        added = self._get_added_effects(trial)
        if trial.prediction is None or trial.prediction.shape != getattr(
            self.baseline.prediction, "shape", None
        ):
            return self._classify_changed_output(group, trial)
        if added & SOURCES or added & {Effect.BRANCH, Effect.DECLARED, Effect.MASK, Effect.NOISE}:
            return self._classify_randomness(group, trial)
        if Effect.DROPOUT in added:
            return "applies dropout in training mode, where it also changes its output in another way"
        if not is_close(self._run_trial(group).prediction, trial.prediction):
            return "uses random numbers of unknown origin in training mode"
        return False

    def _classify_changed_output(self, group: list[nn.Module], trial: Trace) -> bool | str:
        """Evaluation mode is correct only if it loses no dropout that reaches the prediction."""
        baseline, effects = self.baseline, trial.effects
        if trial.outputs is None:
            # The reads and calls that follow the exception are unexplored, and may control dropout.
            has_unexplored_reads = any(
                trial.flag_read_counts[m] < baseline.flag_read_counts[m] for m in group
            )
            names = [self.resolver.runner.names[module] for module in group]
            if has_unexplored_reads or any(
                (name, Effect.INACTIVE_DROPOUT) in baseline.effects for name in names
            ):
                return f"may apply dropout in training mode, where it raises {trial.error!r}"
        else:
            # An auxiliary output matches none of the baseline's, so its dropout is not counted.
            matches = [
                t for t in trial.outputs if any(is_close(t, other) for other in baseline.outputs or ())
            ]
            values = map(trial.interceptor.tracer.get_value, matches or trial.outputs)
            effects = trial.interceptor.count_effects([v for v in values if v], self.resolver.declared_names)
        added = {effect for _, effect in effects - baseline.effects}
        if (
            added & SAMPLED
            and Effect.MASK_TOKEN not in added
            and (trial.outputs is not None or added - {Effect.EXTERNAL})
        ):
            return "is random in training mode, where it also fails or returns other outputs"
        return False

    def _classify_randomness(self, group: list[nn.Module], trial: Trace) -> bool | str:
        """Force the added random variables to both extremes, so that no verdict depends on their values."""
        names = {name for name, _ in trial.effects - self.baseline.effects}
        low, high = (self._run_trial(group, names, level) for level in (0, 1))
        counts = sum((t.effects - self.baseline.effects for t in (low, high) if not t.error), Counter())
        added = {effect for _, effect in counts}
        if len(group) > 1 and (Effect.BRANCH in added or len(counts) < len(added) * len(group)):
            return "must be classified separately from the other modules of its class"
        if added & {Effect.CONTINUOUS, Effect.NOISE}:
            return "applies noise or augmentation other than dropout in training mode"
        if Effect.MASK_TOKEN in added and not added & DROPOUT_EFFECTS:
            return False
        updates_state = trial.modifies_tensors and not self.baseline.modifies_tensors
        if updates_state or added & {Effect.MASK_TOKEN, Effect.BATCH_STATISTICS}:
            return "applies dropout in training mode, where it also changes its output in another way"
        if Effect.EXTERNAL in added and Effect.EXTERNAL_TENSOR not in added:
            return "draws scalars from a Python or NumPy generator in training mode"
        is_forced = not added & {Effect.DISCRETE, Effect.EXTERNAL}
        if is_forced and all(is_close(t.prediction, self.baseline.prediction) for t in (low, high, trial)):
            return True
        if Effect.BRANCH in added:
            outcomes = {(t.interceptor.parameter_use_count, t.interceptor.zeroing_count) for t in (low, high)}
            skips_layers = is_forced and len(outcomes) > 1 and not (low.error or high.error)
            return skips_layers or "takes a random branch in training mode that does not skip a layer"
        return (
            bool(added & {Effect.MASK, Effect.DECLARED})
            or "applies noise or augmentation other than dropout in training mode"
        )
