"""Running sums over draws, from which every term follows. The draws themselves are not kept."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from biasvar.core.categorical import Categorical
from biasvar.core.families import Family
from biasvar.core.memory import allocate_tensor, copy_tensor

# Draws are assigned to this many groups in rotation; the jackknife leaves out one group at a time.
GROUP_COUNT = 10
# Elements per tensor operation: large enough to amortize the call, small enough for the CPU's L2 cache.
# The CPU's size is for float64, and is doubled for float32.
CPU_BLOCK_SIZE = 2**16
ACCELERATOR_BLOCK_SIZE = 2**24
# A float32 sum is promoted to float64 after this many additions, which bounds its rounding error.
MAX_FLOAT32_ADDITIONS = 1024
# The variance of the logit gap is accumulated for this many classes, and kept for the most influential.
TRACKED_CLASS_COUNT, KEPT_CLASS_COUNT = 16, 4
TERMS = ("bias", "variance", "irreducible", "entropy", "mutual_information")
MIXTURES = ("geometric_mixture", "arithmetic_mixture")

type Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Target:
    """Outcomes ``[1, *positions]``, or parameters ``[parameters, *positions]`` of the mean target.

    `irreducible` is NaN at ignored positions.
    """

    values: Tensor
    irreducible: Tensor
    is_outcome: bool

    def __getitem__(self, index: slice | Tensor) -> "Target":
        return Target(self.values[:, index], self.irreducible[index], self.is_outcome)

    def flatten_positions(self, device: torch.device) -> "Target":
        values, irreducible = self.values.flatten(1), self.irreducible.flatten()
        return Target(values.to(device), irreducible.to(device), self.is_outcome)


@dataclass(frozen=True)
class SumOptions:
    """`weights` has one entry for each draw. `group_count` is 1 unless the jackknife is used."""

    weights: Tensor | None = None
    group_count: int = 1
    tracks_gaps: bool = False
    # Saves up to half of the memory: the family is rebuilt from the reference member on each use.
    rebuilds_family: bool = False


def get_block_size(values: Tensor, dtype: torch.dtype = torch.float64) -> int:
    return CPU_BLOCK_SIZE * 8 // dtype.itemsize if values.is_cpu else ACCELERATOR_BLOCK_SIZE


class RunningSums:
    """The sums of one family's statistics over draws ``[draws, parameters, positions]``, added in order."""

    def __init__(self, family_type: type[Family], first_draws: Tensor, options: SumOptions) -> None:
        self._family_type, self._options = family_type, options
        weights = options.weights
        reference = first_draws.detach()[0 if weights is None else int(weights[: len(first_draws)].argmax())]
        self._source = copy_tensor(reference) if options.rebuilds_family else family_type(reference)
        self._tracks_gaps = options.tracks_gaps and issubclass(family_type, Categorical)
        self._tracked_classes: Tensor | None = None
        if self._tracks_gaps and len(reference) > TRACKED_CLASS_COUNT:
            self._tracked_classes = reference.topk(TRACKED_CLASS_COUNT, 0, sorted=False).indices
        self._sums: list[Tensor] = []
        self._gap_square_sum: Tensor | float = 0.0
        self._addition_count = self.draw_count = 0
        self.add_draws(first_draws)

    @property
    def family(self) -> Family:
        return self._family_type(self._source) if isinstance(self._source, Tensor) else self._source

    @property
    def total_weight(self) -> float:
        weights = self._options.weights
        return float(self.draw_count if weights is None else weights.detach()[: self.draw_count].sum())

    def add_draws(self, members: Tensor) -> None:
        family, count = self.family, len(members)
        max_size = max(1, get_block_size(members, family.dtype) * count // members.numel())
        for start, stop in self._split_runs(count, max_size):
            self._add_run(family, members if stop - start == count else members[start:stop])

    def promote(self, family_type: type[Family], reference: Tensor) -> None:
        """Continue in float64, with a family that has the same statistics."""
        self._family_type, self._sums = family_type, [sums.double() for sums in self._sums]
        self._source = reference if self._options.rebuilds_family else family_type(reference)

    def compute_terms(self, target: Target | None = None) -> Tensors:
        """Return each term as ``[positions]`` and each mixture as ``[parameters, positions]``."""
        total_weight = self.total_weight
        return self._evaluate([_sum_draws(sums) / total_weight for sums in self._sums], target)

    @torch.no_grad()
    def compute_jackknife_terms(self, target: Target | None = None) -> Tensors:
        """Return each term with one group of draws left out, as ``[groups, positions]``."""
        group_count, weights = min(self._options.group_count, self.draw_count), self._options.weights
        groups = torch.arange(self.draw_count, device="cpu") % group_count
        masses = groups.bincount(None if weights is None else weights.detach()[: self.draw_count].cpu())
        means = [self._compute_jackknife_means(sums[:group_count], masses.double()) for sums in self._sums]
        return {name: values for name, values in self._evaluate(means, target).items() if name in TERMS}

    @torch.no_grad()
    def compute_gap_moments(self, geometric_mixture: Tensor) -> Tensors:
        """Return the log-odds and gap deviation of the classes that are most likely to overtake the first."""
        if not self._tracks_gaps:
            return {}
        mean = self._select_tracked(_sum_draws(self._sums[0])) / self.total_weight
        variances = (self._gap_square_sum / self.total_weight - mean.square()).nan_to_num(0.0, 0.0, 0.0)
        deviations = variances.clamp_min_(0.0).sqrt_().float()
        log_odds = -self._select_tracked(geometric_mixture).logit().abs().float()
        if len(log_odds) > KEPT_CLASS_COUNT:
            kept = log_odds.add(deviations, alpha=2.5).topk(KEPT_CLASS_COUNT, 0, sorted=False).indices
            log_odds, deviations = log_odds.gather(0, kept), deviations.gather(0, kept)
        weights = self._options.weights
        draw_count = self.draw_count if weights is None else float(1 / weights.detach().square().sum())
        counts = torch.full_like(deviations[:1], draw_count)
        return {"log_odds": log_odds, "gap_deviations": deviations, "effective_draws": counts}

    def _split_runs(self, count: int, max_size: int) -> Iterator[tuple[int, int]]:
        """Split the next `count` draws into whole rotations of the groups and parts of one rotation."""
        start, group_count = 0, self._options.group_count
        while start < count:
            group, size = self.draw_count % group_count, min(max_size, count - start)
            is_whole = not group and size >= group_count
            size = size - size % group_count if is_whole else min(size, group_count - group)
            yield start, start + size
            start += size

    def _add_run(self, family: Family, members: Tensor) -> None:
        count, group_count, weights = len(members), self._options.group_count, self._options.weights
        group = self.draw_count % group_count
        if weights is not None:
            weights = weights[self.draw_count : self.draw_count + count].to(members.device)
        for index, values in enumerate(family.compute_statistics(members)):
            if self._tracks_gaps and not index:
                squares = self._select_tracked(values.detach()).square()
                squares = squares if weights is None else squares * weights.detach().view(-1, 1, 1)
                self._gap_square_sum += _sum_draws(squares)
            if weights is not None:
                # The weights' gradient needs the values, which the next statistic may overwrite.
                values = values.clone() if weights.requires_grad else values
                values = values * weights.view(-1, *[1] * (values.ndim - 1))
            if count > group_count:
                values = _sum_draws(values.view(-1, group_count, *values.shape[1:]))
            if self.draw_count:
                self._sums[index][group : group + count].add_(values)
            else:
                self._sums.append(_start_groups(values, group_count))
        self.draw_count += count
        self._addition_count += 1
        if self._addition_count == MAX_FLOAT32_ADDITIONS:
            self._sums = [sums.double() for sums in self._sums]

    def _select_tracked(self, values: Tensor) -> Tensor:
        classes = self._tracked_classes
        return values if classes is None else values.gather(-2, classes.expand(*values.shape[:-2], -1, -1))

    def _compute_jackknife_means(self, sums: Tensor, masses: Tensor) -> Tensor:
        # A logit of -inf in one group stays in every replicate, since it cannot be subtracted.
        finite, total = sums.nan_to_num(neginf=0.0), _sum_draws(sums)
        if self._options.weights is None:
            return finite.sub_(total).div_((masses - masses.sum()).to(sums).view(-1, *[1] * (sums.ndim - 1)))
        # Subtracting a group with nearly all the weight from the total would leave only rounding error.
        others = 1.0 - torch.eye(len(masses), dtype=torch.float64, device="cpu")
        shares = (others / (others @ masses)[:, None]).to(sums.device)
        return torch.tensordot(shares, finite, 1).where(total.isfinite(), total)

    def _evaluate(self, means: list[Tensor], target: Target | None) -> Tensors:
        family = self.family
        terms = family.compute_terms(*means)
        centroid = terms.pop("centroid")
        terms.setdefault("geometric_mixture", centroid)
        if target:
            bias = (
                family.compute_nll(target.values[0], centroid)
                if target.is_outcome
                else family.compute_divergence(target.values, centroid)
            )
            terms["bias"] = bias.masked_fill(target.irreducible.isnan(), math.nan)
            terms["irreducible"] = target.irreducible.expand_as(bias).clone()
        return terms


def has_classes_innermost(values: Tensor) -> bool:
    """torch gives the result of `sum` a contiguous last axis, which is slow for this layout."""
    return values.ndim > 1 and values.stride(-2) == 1


def _sum_draws(values: Tensor) -> Tensor:
    if values.shape[0] == 1:
        return values[0]
    return values.mT.sum(0).mT if has_classes_innermost(values) and values.ndim > 2 else values.sum(0)


def _start_groups(values: Tensor, group_count: int) -> Tensor:
    """Return a copy of `values` that is padded with zeros to `group_count` draws."""
    is_transposed = has_classes_innermost(values) and values.ndim > 2
    values = values.mT if is_transposed else values
    sums = allocate_tensor((group_count, *values.shape[1:]), values)
    sums[: len(values)], sums[len(values) :] = values, 0.0
    return sums.mT if is_transposed else sums
