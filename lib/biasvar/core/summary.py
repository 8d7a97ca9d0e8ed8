"""Reduce a stack or a stream of draws to terms and error statistics, tile by tile."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from biasvar.core.categorical import (
    MAX_DIRECT_FLOAT32_DRAWS,
    Categorical,
    DirectCategorical,
    DirectFloat32Categorical,
    Float32Categorical,
)
from biasvar.core.errors import compute_sequential_replicates
from biasvar.core.families import MANY_CLASSES, Family
from biasvar.core.memory import allocate_tensor, check_memory, concatenate_padded
from biasvar.core.sums import (
    GROUP_COUNT,
    MIXTURES,
    TERMS,
    SumOptions,
    Target,
    Tensors,
    get_block_size,
    has_classes_innermost,
)
from biasvar.core.tiles import FALLBACK_TYPES, Tile

# The jackknife's sums take up to 160 bytes for each element of a draw. Larger streams use checkpoints.
MAX_JACKKNIFE_ELEMENTS = 3 * 2**20
# For a stream with larger draws, the family is rebuilt on each use.
MAX_CACHED_ELEMENTS = 2**24
# The standard errors of a stack are deferred, with a copy of it, up to these sizes: in all, and for each
# element of a draw. Without mixtures the result must be small, so only small stacks are copied.
MAX_DEFERRED_BYTES, MAX_DEFERRED_ELEMENT_BYTES, SMALL_STACK_BYTES = 2**28, 512, 2**19
# Draws rarely agree by chance this many times, so they identify the ill-conditioned positions.
PROBE_DRAW_COUNT = 4
# A stack of more blocks than this takes its arithmetic from a sample of about this many positions.
MIN_SAMPLED_BLOCKS, SAMPLE_SIZE = 16, 16


@dataclass(frozen=True)
class Summary:
    """Terms ``[batch, ...]`` with mixtures ``[batch, parameters, ...]``; statistics ``[n, batch, ...]``."""

    terms: Tensors
    get_error_statistics: Callable[[], Tensors]
    draw_count: int

    def move_to(self, device: torch.device) -> "Summary":
        """Return a summary on `device` whose error statistics are no longer deferred."""
        terms, statistics = (
            {name: values.to(device) for name, values in tensors.items()}
            for tensors in (self.terms, self.get_error_statistics())
        )
        return Summary(terms, statistics.copy, self.draw_count)

    @staticmethod
    def concatenate(parts: list["Summary"]) -> "Summary":
        """Join along the batch axis, padding the other axes with NaN. Empties `parts` to free memory."""
        if len(parts) == 1:
            return parts.pop()
        draw_count, terms = parts[0].draw_count, [dict(part.terms) for part in parts]
        statistics = [dict(part.get_error_statistics()) for part in parts]
        parts.clear()
        return Summary(_concatenate(terms, 0), _concatenate(statistics, 1).copy, draw_count)


@dataclass(frozen=True)
class Reducer:
    """The settings of a reduction. `weights` are positive, sum to 1 and have one entry for each draw."""

    family: type[Family] = Categorical
    weights: Tensor | None = None
    target: Target | None = None
    has_mixtures: bool = True
    has_errors: bool = True
    can_defer_errors: bool = True

    def reduce_stack(
        self, draws: Tensor, convert: Callable[[Tensor], Tensor] = lambda block: block
    ) -> Summary:
        """Reduce `draws`, whose rows `convert` maps to ``[draws, batch, parameters, ...]``."""
        count, size = len(draws), draws.nbytes
        is_cheap = self.has_mixtures and count * draws.element_size() <= MAX_DEFERRED_ELEMENT_BYTES
        if (
            self.has_errors
            and self.can_defer_errors
            and size <= (MAX_DEFERRED_BYTES if is_cheap else SMALL_STACK_BYTES)
        ):
            terms = replace(self, has_errors=False).reduce_stack(draws, convert).terms
            copied = allocate_tensor(draws.shape, draws).copy_(draws.detach())
            return Summary(terms, partial(self._compute_error_statistics, copied, convert), count)
        return self._reduce_tiles(draws, convert)

    def reduce_stream(
        self, blocks: Iterable[Tensor], draw_count: int | None = None, uses_checkpoints: bool = False
    ) -> Summary:
        """Reduce blocks ``[draws, batch, parameters, ...]`` in one pass. `draw_count` is their total."""
        tiles: list[Tile] = []
        checkpoints: list[tuple[float, Tensors]] = []
        schedule, checkpoint, seen = _schedule_checkpoints(draw_count), 0, 0
        for block in blocks:
            members = _flatten_positions(block)
            if not tiles:
                shape = (block.shape[1], *block.shape[3:])
                self._check_memory(members, shape)
                uses_checkpoints = uses_checkpoints or members[0].numel() > MAX_JACKKNIFE_ELEMENTS
                group_count = 1 if uses_checkpoints else min(GROUP_COUNT, draw_count or GROUP_COUNT)
                family = self._select_family(members)
                width = _get_tile_width(members, family)
                tiles = self._build_stream_tiles(members, family, width, group_count)
            while len(members):
                if uses_checkpoints and seen == checkpoint:
                    checkpoint = next(schedule)
                count = min(len(members), checkpoint - seen) if uses_checkpoints else len(members)
                for tile, part in zip(tiles, members[:count].split(width, -1), strict=True):
                    tile.add_draws(part)
                members, seen = members[count:], seen + count
                if seen == checkpoint != draw_count:
                    writer = _TileWriter(shape)
                    for tile in tiles:
                        writer.write(tile.compute_partial_terms())
                    checkpoints = [
                        *checkpoints[-GROUP_COUNT:],
                        (self._sum_weights(seen), writer.get_tensors()),
                    ]
            # Free this block before the next is computed.
            del block, members, part
        summary = self._collect((tiles.pop(0) for _ in range(len(tiles))), shape, seen)
        if not uses_checkpoints or seen == 1:
            return summary
        if seen != checkpoint or seen == draw_count:
            checkpoints.append(
                (self._sum_weights(seen), {k: v for k, v in summary.terms.items() if k in TERMS})
            )
        statistics = summary.get_error_statistics() | compute_sequential_replicates(checkpoints, seen)
        return replace(summary, get_error_statistics=statistics.copy)

    def _build_stream_tiles(
        self, members: Tensor, family: type[Family], width: int, group_count: int
    ) -> list[Tile]:
        element_count = members[0].numel()
        is_large = element_count > MAX_JACKKNIFE_ELEMENTS
        options = SumOptions(self.weights, group_count, True, element_count > MAX_CACHED_ELEMENTS)
        target = self._flatten_target(members)
        return [
            Tile(
                family, options, target and target[start : start + width], 2 if is_large else PROBE_DRAW_COUNT
            )
            for start in range(0, members.shape[-1], width)
        ]

    def _sum_weights(self, count: int) -> float:
        return count if self.weights is None else float(self.weights[:count].sum())

    def _reduce_tiles(self, draws: Tensor, convert: Callable[[Tensor], Tensor]) -> Summary:
        count, row_count = draws.shape[:2]
        group_count = min(GROUP_COUNT, count) if self.has_errors else 1
        options = SumOptions(self.weights, group_count, self.has_errors)
        chunk_rows = max(
            1, get_block_size(draws, torch.float32) * row_count * count // (draws.numel() * group_count)
        )
        # The gradient of one split costs far less than that of many slices.
        chunks = map(convert, draws.split(chunk_rows, 1) if chunk_rows < row_count else [draws])
        first = next(chunks)
        shape, target = (row_count, *first.shape[3:]), self._flatten_target(first)
        family = self._select_family(first.transpose(1, 2))
        if family in FALLBACK_TYPES and draws.numel() > MIN_SAMPLED_BLOCKS * get_block_size(draws):
            family = _sample_family(family, draws.detach(), convert)

        def fill_tiles() -> Iterator[Tile]:
            start = 0
            for members in map(_flatten_positions, itertools.chain([first], chunks)):
                if not start:
                    self._check_memory(members, shape)
                width = _get_tile_width(members, family, group_count)
                for part in members.split(width, -1) if width < members.shape[-1] else [members]:
                    tile = Tile(family, options, target and target[start : start + part.shape[-1]], None)
                    tile.add_draws(part)
                    start += part.shape[-1]
                    yield tile

        return self._collect(fill_tiles(), shape, count)

    @torch.no_grad()
    def _compute_error_statistics(self, draws: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensors:
        return replace(self, has_mixtures=False)._reduce_tiles(draws, convert).get_error_statistics()

    def _select_family(self, members: Tensor) -> type[Family]:
        if self.family is not Categorical or self.weights is not None:
            return self.family
        # The bias against a distribution is ill-conditioned where the two are close.
        has_soft_target = self.target is not None and not self.target.is_outcome
        needs_float64 = members.dtype == torch.float64 or members.requires_grad or has_soft_target
        uses_float32 = not needs_float64 and members.shape[1] >= MANY_CLASSES
        return Float32Categorical if uses_float32 else DirectCategorical

    def _flatten_target(self, like: Tensor) -> Target | None:
        return self.target and self.target.flatten_positions(like.device)

    def _check_memory(self, members: Tensor, shape: Sequence[int]) -> None:
        check_result_memory(math.prod(shape), members.shape[1] * self.has_mixtures, members.device)

    def _collect(self, tiles: Iterator[Tile], shape: tuple[int, ...], draw_count: int) -> Summary:
        names = (*TERMS, *MIXTURES) if self.has_mixtures else TERMS
        term_writer, statistic_writer = _TileWriter(shape), _TileWriter(shape)
        for tile in tiles:
            terms = tile.compute_terms()
            if self.has_errors:
                statistic_writer.write(tile.compute_error_statistics(terms))
            term_writer.write({name: terms[name] for name in names if name in terms}, torch.float64)
        terms = {k: v.transpose(0, 1) if k in MIXTURES else v for k, v in term_writer.get_tensors().items()}
        return Summary(terms, statistic_writer.get_tensors().copy, draw_count)


def check_result_memory(position_count: int, class_count: int, device: torch.device) -> None:
    """Raise if a result cannot fit. `class_count` is 0 for a result without mixtures."""
    term_bytes, mixture_bytes = 8 * len(TERMS) * (GROUP_COUNT + 2), 8 * len(MIXTURES) * class_count
    advice = "pass return_mixtures=False, or fewer inputs" if class_count else "pass fewer inputs"
    check_memory(position_count * (term_bytes + mixture_bytes), device, advice)


class _TileWriter:
    """Concatenates tiles along the position axis, in place unless gradients flow through them."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._size, self._written = shape, math.prod(shape), 0
        self._tensors: Tensors = {}
        self._parts: dict[str, list[Tensor]] = {}

    def write(self, tile: Tensors, dtype: torch.dtype | None = None) -> None:
        for name, values in tile.items():
            stop = self._written + values.shape[-1]
            if values.requires_grad or values.shape[-1] == self._size:
                self._parts.setdefault(name, []).append(values.to(dtype or values.dtype))
                continue
            if name not in self._tensors and has_classes_innermost(values):
                self._tensors[name] = allocate_tensor((self._size, len(values)), values, dtype).T
            elif name not in self._tensors:
                self._tensors[name] = allocate_tensor((*values.shape[:-1], self._size), values, dtype)
            self._tensors[name][..., self._written : stop] = values
        self._written = stop

    def get_tensors(self) -> Tensors:
        joined = {name: torch.cat(v, -1) if len(v) > 1 else v[0] for name, v in self._parts.items()}
        return {name: values.unflatten(-1, self._shape) for name, values in (self._tensors | joined).items()}


def _sample_family(family: type[Family], draws: Tensor, convert: Callable[[Tensor], Tensor]) -> type[Family]:
    """Return the cheapest arithmetic that is accurate at most positions of a sample of `draws`."""
    if family is Float32Categorical and len(draws) <= MAX_DIRECT_FLOAT32_DRAWS:
        family = DirectFloat32Categorical
    row_stride = max(SAMPLE_SIZE, draws.shape[1] // SAMPLE_SIZE)
    members = _flatten_positions(convert(draws[:PROBE_DRAW_COUNT, ::row_stride]))
    tile = Tile(family, SumOptions(), None, None)
    tile.add_draws(members[..., :: max(1, members.shape[-1] // SAMPLE_SIZE)])
    return tile.family_type


def _flatten_positions(block: Tensor) -> Tensor:
    """Return ``[draws, parameters, positions]``."""
    return block.transpose(1, 2).flatten(2)


def _get_tile_width(members: Tensor, family: type[Family], draw_count: int = 1) -> int:
    return math.ceil(get_block_size(members, family.dtype) / (members.shape[1] * draw_count))


def _schedule_checkpoints(draw_count: int | None) -> Iterator[int]:
    """Yield equally spaced draw counts, or geometrically spaced ones if the total is unknown."""
    if draw_count:
        count = min(GROUP_COUNT, draw_count)
        yield from (draw_count * (index + 1) // count for index in range(count))
    checkpoint = draw_count or 0
    while True:
        checkpoint += max(1, checkpoint // 4)
        yield checkpoint


def _concatenate(parts: list[Tensors], axis: int) -> Tensors:
    if len({"bias" in part for part in parts}) > 1:
        raise ValueError("some batches have a target and others have none")
    names = [name for name in parts[0] if all(name in part for part in parts)]
    return {name: concatenate_padded([part.pop(name) for part in parts], axis) for name in names}
