"""Observe what the dispatcher cannot: reads of ``module.training`` or grad mode, and other generators.

Both monitors report only the thread that started them, and do not change what other threads compute.
"""

import os
import random
import sys
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import BuiltinMethodType, CodeType, FrameType, MethodType
from typing import Any

import numpy as np
import torch
from torch import nn

# The code of these layers only switches dropout or running statistics, so its reads need no analysis.
KNOWN_READERS = {
    f"torch.nn.modules.{name}"
    for name in ("dropout", "activation", "rnn", "transformer", "batchnorm", "instancenorm")
}
GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator)
CORE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"
UNMONITORED_PATHS = (f"{Path(torch.__file__).parent}{os.sep}", CORE_DIRECTORY, random.__file__)
MONITORING_TOOL_NAME = "biasvar"


class TrainingFlagMonitor:
    """A descriptor for ``nn.Module.training`` that counts the reads of each module's flag."""

    def __init__(self) -> None:
        self.read_counts: Counter[nn.Module] = Counter()
        self._thread_id = threading.get_ident()

    def start(self) -> None:
        nn.Module.training = self  # type: ignore[assignment]

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> bool:
        if module is None or "training" not in vars(module):
            raise AttributeError("training")
        reader = sys._getframe(1).f_globals.get("__name__")
        if reader not in KNOWN_READERS and threading.get_ident() == self._thread_id:
            self.read_counts[module] += 1
        return vars(module)["training"]

    def __set__(self, module: nn.Module, is_training: bool) -> None:
        vars(module)["training"] = is_training


def start_call_monitor(on_use: Callable[[Any], None], on_grad_mode_read: Callable[[], None]) -> None:
    """Report each use of a Python or NumPy generator just before it, and each `torch.is_grad_enabled`."""
    thread_id = threading.get_ident()

    def on_call(code: CodeType, offset: int, function: Any, first_argument: Any) -> Any:
        if code.co_filename.startswith(UNMONITORED_PATHS):
            return sys.monitoring.DISABLE
        if function is torch.is_grad_enabled and threading.get_ident() == thread_id:
            on_grad_mode_read()
        function = function.func if type(function) is partial else function
        owner = function.__self__ if type(function) in (MethodType, BuiltinMethodType) else first_argument
        is_generator_call = function is torch.manual_seed or issubclass(type(owner), GENERATOR_TYPES)
        if is_generator_call and threading.get_ident() == thread_id and not _is_importing(sys._getframe(1)):
            on_use(torch.default_generator if function is torch.manual_seed else owner)
        return None

    # sys.monitoring has six tool identifiers, and reserves 0, 1, 2 and 5 by convention.
    tool_id = next(i for i in (4, 3, 5, 2) if sys.monitoring.get_tool(i) in (None, MONITORING_TOOL_NAME))
    if sys.monitoring.get_tool(tool_id) is None:
        sys.monitoring.use_tool_id(tool_id, MONITORING_TOOL_NAME)
    sys.monitoring.register_callback(tool_id, sys.monitoring.events.CALL, on_call)
    sys.monitoring.set_events(tool_id, sys.monitoring.events.CALL)


def _is_importing(frame: FrameType | None) -> bool:
    """Whether `frame` belongs to a lazy import that the forward pass triggered."""
    while frame and not frame.f_code.co_filename.startswith((CORE_DIRECTORY, "<frozen importlib")):
        frame = frame.f_back
    return frame is not None and not frame.f_code.co_filename.startswith(CORE_DIRECTORY)


def stop_monitors() -> None:
    """Remove both monitors. It is idempotent."""
    for tool_id in range(6):
        if sys.monitoring.get_tool(tool_id) == MONITORING_TOOL_NAME:
            sys.monitoring.set_events(tool_id, sys.monitoring.events.NO_EVENTS)
            sys.monitoring.register_callback(tool_id, sys.monitoring.events.CALL, None)
            sys.monitoring.free_tool_id(tool_id)
    if isinstance(vars(nn.Module).get("training"), TrainingFlagMonitor):
        del nn.Module.training
