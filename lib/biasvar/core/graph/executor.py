"""Execute a traced graph for a block of draws. Each `Value` has a leading draw axis."""

import math
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor

from biasvar.core.graph.dropout_site import DropoutSite
from biasvar.core.graph.nodes import Guard, Node, RandomCall, RandomSource, Value
from biasvar.core.graph.operators import aten, find_tensors, get_operator_info
from biasvar.core.graph.passes import LINEAR_OPERATORS, eliminate_dead_nodes, simplify_graph
from biasvar.core.graph.sparse_linear import SparseLinearChain, fuse_linear_chains
from biasvar.core.graph.vectorize import run_vectorized
from biasvar.core.graph.views import ReadView, WriteView

# The target element count of a block's largest tensor. On a CPU it should fit in the cache.
CPU_BLOCK_ELEMENTS = 2**20
MAX_CPU_BLOCK_ELEMENTS = 2**25
# Most nodes of a long graph are views or small tensors, whose calls only a larger block amortises.
NODES_PER_BLOCK_FACTOR, MAX_BLOCK_FACTOR = 16, 4
# On a CUDA device that tensor has one element for this many bytes of device memory.
CUDA_BYTES_PER_BLOCK_ELEMENT = 512


class GraphMismatchError(Exception):
    """A draw produced a shape or a branch condition that differs from the traced one."""


def get_block_elements(device: torch.device) -> int:
    if device.type != "cuda":
        return CPU_BLOCK_ELEMENTS
    return torch.cuda.get_device_properties(device).total_memory // CUDA_BYTES_PER_BLOCK_ELEMENT


class Executor:
    def __init__(
        self, nodes: list[Node], result: Value | Tensor, source: RandomSource, device: torch.device
    ) -> None:
        self.result, self.source, self.device = Value(result.shape, result.dtype), source, device
        # A final consumer prevents the passes from fusing the result into another node.
        inputs = [result] if isinstance(result, Value) else []
        nodes = [*nodes, Node(aten.alias.default, [result], {}, [self.result], inputs)]
        nodes = simplify_graph(eliminate_dead_nodes(nodes, [self.result]))
        self.nodes = fuse_linear_chains(nodes, source)
        self._last_consumers = {value: node for node in self.nodes for value in node.inputs}
        self.draws_per_block = self._compute_draws_per_block()

    def run_block(self, draws: range) -> Tensor:
        device_type = "cuda" if self.device.type == "cuda" else "cpu"
        # The graph already contains the casts that autocast inserted.
        was_autocast_enabled = torch.is_autocast_enabled(device_type)
        torch.set_autocast_enabled(device_type, False)
        try:
            return self._run_nodes(draws)
        finally:
            torch.set_autocast_enabled(device_type, was_autocast_enabled)

    def _compute_draws_per_block(self) -> int:
        shapes = [value.shape for node in self.nodes for value in node.outputs]
        shapes += [node.op.shape for node in self.nodes if isinstance(node.op, DropoutSite)]
        # Reading a large weight is amortised only over about as many activations as it has elements.
        weights = [
            w for node in self.nodes if node.op in LINEAR_OPERATORS for w in find_tensors(node.args[1])
        ]
        weight_elements = min(max((weight.numel() for weight in weights), default=0), MAX_CPU_BLOCK_ELEMENTS)
        factor = min(len(self.nodes) // NODES_PER_BLOCK_FACTOR, MAX_BLOCK_FACTOR)
        block_elements = max(get_block_elements(self.device), weight_elements, factor * CPU_BLOCK_ELEMENTS)
        return max(1, block_elements // max(1, *map(math.prod, shapes)))

    def _run_nodes(self, draws: range) -> Tensor:
        values: dict[Value, Tensor] = {}
        for node in self.nodes:
            for value, output in zip_longest(node.outputs, self._run_node(node, values, draws)):
                if value is None or output is None or output.shape[1:] != value.shape:
                    raise GraphMismatchError("the shape of a tensor depends on the draw")
                values[value] = output
            for value in node.inputs:
                if self._last_consumers[value] is node:
                    values.pop(value, None)
        return values[self.result]

    def _run_node(self, node: Node, values: dict[Value, Tensor], draws: range) -> list[Tensor]:
        op = node.op
        if isinstance(op, DropoutSite):
            # The arguments of attention can have fewer axes than its mask.
            aligned = {v: values[v][:, *[None] * (len(op.shape) - len(v.shape))] for v in node.inputs}
            return node.run(aligned, partial(op.apply_masks, self.source.draw_masks(op, draws)))
        if isinstance(op, SparseLinearChain):
            return node.run(values, partial(op, draws))
        if isinstance(op, ReadView | WriteView):
            return node.run(values)
        if isinstance(op, Guard):
            if not op.holds_for(values[node.args[0]]):
                raise GraphMismatchError("control flow depends on the draw")
            return []
        if not node.inputs and not isinstance(op, RandomCall):
            return [output.expand(len(draws), *output.shape) for output in node.run(values)]
        outputs = None if isinstance(op, RandomCall) else run_vectorized(node, values, len(draws))
        return outputs or self._run_per_draw(node, values, draws)

    def _run_per_draw(self, node: Node, values: dict[Value, Tensor], draws: range) -> list[Tensor]:
        results = []
        for index, draw in enumerate(draws):
            op = node.op
            if isinstance(op, RandomCall):
                op = partial(self._run_random_call, op, draw)
            outputs = node.run({value: values[value][index] for value in node.inputs}, op)
            if [output.shape for output in outputs] != [value.shape for value in node.outputs]:
                raise GraphMismatchError("the shape of a tensor depends on the draw")
            results.append(outputs)
        return [torch.stack(same) if len(same) > 1 else same[0][None] for same in zip(*results, strict=True)]

    def _run_random_call(self, call: RandomCall, draw: int, /, *args: Tensor, **kwargs: object) -> object:
        if get_operator_info(call.op).mutated_parameters:
            args = (args[0].clone(), *args[1:])
        return self.source.run_random_call(call, draw, *args, **kwargs)
