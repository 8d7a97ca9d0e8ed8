"""Accumulate one range of positions, each with the cheapest arithmetic that is accurate there."""

import copy
import math
import sys

import torch
from torch import Tensor

from biasvar.core.categorical import (
    Categorical,
    DirectCategorical,
    DirectFloat32Categorical,
    Float32Categorical,
    PromotedCategorical,
)
from biasvar.core.families import Family
from biasvar.core.memory import copy_tensor
from biasvar.core.sums import TERMS, RunningSums, SumOptions, Target, Tensors

# The arithmetic that replaces each of these where it is inaccurate.
FALLBACK_TYPES: dict[type[Family], type[Family]] = {
    DirectFloat32Categorical: Float32Categorical,
    Float32Categorical: DirectCategorical,
    DirectCategorical: Categorical,
}
# A stream leaves float32 unless its draw count can grow by this factor before the next accuracy check.
MIN_MARGIN = 1.5


class Tile:
    """Sums in the arithmetic of `family_type`, with a nested tile for the ill-conditioned positions.

    The first `probe_count` draws determine which positions those are; if it is None, all draws, which must
    then be added at once.
    """

    def __init__(
        self, family_type: type[Family], options: SumOptions, target: Target | None, probe_count: int | None
    ) -> None:
        self.family_type, self._options, self._target = family_type, options, target
        self._probe_count = probe_count
        self._pending: list[Tensor] = []
        self._sums: RunningSums | None = None
        self._fallback: tuple[Tensor, Tile] | None = None
        self._terms: Tensors | None = None
        self._draw_limit = sys.maxsize

    def add_draws(self, members: Tensor) -> None:
        """Add ``[draws, parameters, positions]``. The caller may overwrite `members` afterwards."""
        if self._sums:
            if self._fallback:
                self._fallback[1].add_draws(members[..., self._fallback[0]])
            while len(members) > (count := self._draw_limit - self._sums.draw_count):
                if count:
                    self._sums.add_draws(members[:count])
                members = members[count:]
                self._update_draw_limit(self._sums, self._sums.compute_terms())
            self._sums.add_draws(members)
        elif sum(map(len, self._pending)) + len(members) < (self._probe_count or 0):
            self._pending.append(copy_tensor(members))
        else:
            self._pending.append(members)
            self._start_sums()

    def compute_terms(self) -> Tensors:
        sums = self._sums or self._start_sums()
        terms = self._terms or sums.compute_terms(self._target)
        if self._fallback:
            terms = _scatter(terms, self._fallback[0], self._fallback[1].compute_terms())
        if sums.draw_count == 1:
            terms |= {name: terms[name] * 0.0 for name in ("variance", "mutual_information") if name in terms}
        return terms

    def compute_partial_terms(self) -> Tensors:
        """Return the terms of the draws so far, without ending the probe."""
        terms = (self if self._sums else copy.copy(self)).compute_terms()
        return {name: terms[name].detach() for name in TERMS if name in terms}

    def compute_error_statistics(self, terms: Tensors) -> Tensors:
        """Return the input of `StandardErrors`, given the result of `compute_terms`."""
        assert self._sums
        if self._sums.draw_count == 1:
            return {name: torch.full_like(terms[name][None], math.nan) for name in TERMS if name in terms}
        return self._compute_statistics(terms["geometric_mixture"])

    def _compute_statistics(self, geometric_mixture: Tensor) -> Tensors:
        assert self._sums
        statistics = self._sums.compute_gap_moments(geometric_mixture)
        if self._options.group_count > 1:
            statistics = self._sums.compute_jackknife_terms(self._target) | statistics
        if not self._fallback:
            return statistics
        index, tile = self._fallback
        return _scatter(statistics, index, tile._compute_statistics(geometric_mixture[:, index]))

    def _start_sums(self) -> RunningSums:
        pending, self._pending = self._pending, []
        members = pending[0] if len(pending) == 1 else torch.cat([part.mT for part in pending]).mT
        if len(members) == 1 and issubclass(self.family_type, Categorical):
            self._sums = RunningSums(DirectCategorical, members, self._options)
            return self._sums
        while True:
            self._sums = RunningSums(self.family_type, members, self._options)
            if self.family_type not in FALLBACK_TYPES:
                return self._sums
            terms, family = self._sums.compute_terms(self._target), self._sums.family
            assert isinstance(family, Categorical)
            (index,) = family.is_accurate(terms).logical_not().nonzero(as_tuple=True)
            if len(index) <= members.shape[-1] / 2:
                break
            self.family_type = FALLBACK_TYPES[self.family_type]
        if len(index):
            probe_count = self._probe_count and len(members)
            target = self._target and self._target[index]
            self._fallback = index, Tile(FALLBACK_TYPES[self.family_type], self._options, target, probe_count)
            self._fallback[1].add_draws(members[..., index])
        if not self._probe_count:
            self._terms = terms
        elif self.family_type is Float32Categorical:
            self._update_draw_limit(self._sums, terms)
        return self._sums

    def _update_draw_limit(self, sums: RunningSums, terms: Tensors) -> None:
        """Set the draw count up to which float32 is accurate, or promote the sums to float64.

        No further draw lowers the product of the draw count and the variance, or the mutual information.
        """
        family = sums.family
        assert isinstance(family, Float32Categorical)
        margins = family.compute_margin(terms)
        if self._fallback:
            margins[self._fallback[0]] = math.inf
        if MIN_MARGIN <= (margin := float(margins.min())) < math.inf:
            self._draw_limit = int(margin * sums.draw_count)
        else:
            sums.promote(PromotedCategorical, family.logits)
            self._draw_limit = sys.maxsize


def _scatter(tensors: Tensors, index: Tensor, replacements: Tensors) -> Tensors:
    """Return the entries of `tensors` that are in `replacements`, with those at the positions `index`."""
    merged = {}
    for name in (name for name in tensors if name in replacements):
        values = replacements[name]
        dtype = torch.promote_types(tensors[name].dtype, values.dtype)
        merged[name] = tensors[name].to(dtype, copy=tensors[name].requires_grad)
        merged[name][..., index] = values.to(dtype)
    return merged
