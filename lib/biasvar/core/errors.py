"""Monte Carlo standard errors of the terms."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from biasvar.core.predictions import as_tensor
from biasvar.core.sums import GROUP_COUNT, TERMS, Tensors, get_block_size

QUADRATURE_NODES, QUADRATURE_WEIGHTS = np.polynomial.hermite_e.hermegauss(24)
# The Gaussian is clipped at this many standard deviations, since a run seldom has a draw beyond them.
MAX_NODE = 3.5
# Below this deviation a divergence is quadratic in it, and is rescaled since its formula would cancel.
MIN_DEVIATION = 1e-4
GAP_STATISTICS = ("log_odds", "gap_deviations", "effective_draws")


class StandardErrors:
    """How far each term would move with other draws. :ref:`estimation` derives them.

    The attributes ``bias``, ``variance``, ``irreducible``, ``loss``, ``entropy`` and ``mutual_information``
    have the shape of their terms. Each is a jackknife estimate over ten groups of draws. For classifiers,
    all but ``bias`` and ``irreducible`` are raised to the error under Gaussian logits, which allows for rare
    draws. They are NaN for one draw; those of the variance and the mutual information are NaN for two.
    """

    def __init__(self, get_statistics: Callable[[], Tensors]) -> None:
        self._get_statistics = get_statistics

    def mean(self, term: str, where: Any = None) -> float:
        """The standard error of `Decomposition.mean`. It allows for the masks that inputs share."""
        replicates = check_term(term, self._get_replicates(term))
        means = select_positions(replicates, where, self._statistics.get("irreducible")).nanmean(1)
        return float(_compute_jackknife_error(means, term))

    def __getattr__(self, term: str) -> Tensor | None:
        if term not in (*TERMS, "loss"):
            raise AttributeError(term)
        if (replicates := self._get_replicates(term)) is None:
            return None
        error = _compute_jackknife_error(replicates, term)
        if term in ("bias", "irreducible") or "log_odds" not in self._statistics:
            return error
        return error.maximum(
            _compute_gaussian_error(term, *map(self._statistics.__getitem__, GAP_STATISTICS))
        )

    def __getstate__(self) -> dict[str, Any]:
        """The stored state holds only tensors, so it does not depend on how they were computed."""
        return {"_all": self._statistics}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._statistics = state["_all"]

    @cached_property
    def _statistics(self) -> Tensors:
        statistics = self._get_statistics()
        self._get_statistics = statistics.copy
        return statistics

    def _get_replicates(self, term: str) -> Tensor | None:
        if term == "loss" and "bias" in self._statistics:
            return self._statistics["bias"] + self._statistics["variance"] + self._statistics["irreducible"]
        return self._statistics.get(term)


def compute_sequential_replicates(checkpoints: list[tuple[float, Tensors]], draw_count: int) -> Tensors:
    """Return replicates with the spread of the jackknife's, from the weight and the terms at each checkpoint.

    To first order, an increment of weight times term is the sum of the influences of its draws.
    """
    checkpoints, replicate_count = checkpoints[-GROUP_COUNT:], min(GROUP_COUNT, draw_count)
    count, (total_weight, terms) = len(checkpoints), checkpoints[-1]
    scale = math.sqrt(count / (count - 1) * replicate_count / (replicate_count - 1)) / total_weight
    replicates = {}
    for name, term in terms.items():
        # The residuals of the empty prefix and of the last checkpoint are 0.
        residuals = [0 * term, *(weight * (partial[name] - term) for weight, partial in checkpoints)]
        residuals += [0 * term] * (replicate_count - count)
        replicates[name] = term - scale * torch.stack(residuals).diff(dim=0)
    return replicates


def check_term(term: str, values: Tensor | None) -> Tensor:
    if term not in (*TERMS, "loss"):
        raise ValueError(f"term must be one of {', '.join(TERMS)} or loss; got {term!r}")
    if values is None:
        raise ValueError(f"this result has no {term}: it needs a target, or does not apply to this family")
    return values


def select_positions(values: Tensor, where: Any, irreducible: Tensor | None) -> Tensor:
    """Return ``[n, selected]`` from ``[n, *positions]``: by default, the positions that have a target."""
    values, shape = values.detach(), values.shape[1:]
    if where is not None:
        mask = as_tensor(where, "where").to(values.device)
        if mask.shape != shape[: mask.ndim] or not ((mask == 0) | (mask == 1)).all():
            raise ValueError(
                f"where must be a mask of booleans, or of 0 and 1, over the positions {list(shape)}; "
                f"got {mask.dtype} of shape {list(mask.shape)}"
            )
        values = values[:, mask.bool()]
    elif irreducible is not None and (is_ignored := irreducible[0].isnan()).any() and not is_ignored.all():
        values = values[:, ~is_ignored]
    return values.reshape(len(values), values[0].numel())


def _compute_jackknife_error(replicates: Tensor, term: str) -> Tensor:
    # A replicate of two draws has one member, whose variance and mutual information are always 0.
    if len(replicates) < (3 if term in ("variance", "mutual_information") else 2):
        return torch.full_like(replicates[0], math.nan)
    return ((replicates - replicates.mean(0)).square().mean(0) * (len(replicates) - 1)).sqrt()


def _compute_gaussian_error(term: str, log_odds: Tensor, deviations: Tensor, draw_count: Tensor) -> Tensor:
    """The standard error of `term` if each class's log-odds were Gaussian and independent of the others."""
    nodes = torch.from_numpy(QUADRATURE_NODES.clip(-MAX_NODE, MAX_NODE)).to(log_odds.device)
    weights = torch.from_numpy(QUADRATURE_WEIGHTS / QUADRATURE_WEIGHTS.sum()).to(log_odds.device)
    chunk_size, variances = max(1, get_block_size(log_odds) // len(nodes)), []
    scales: Tensor | float = 1.0
    if term != "entropy":
        scales = (deviations.double() / MIN_DEVIATION).clamp_max(1.0) ** 4
        deviations = deviations.clamp_min(MIN_DEVIATION)
    for center, deviation in zip(
        *(t.reshape(-1, 1).split(chunk_size) for t in (log_odds, deviations)), strict=True
    ):
        center, deviation = center.double(), deviation.double()
        logits = torch.addcmul(center, deviation, nodes)
        if term in ("variance", "loss"):
            influence = softplus(logits) - center.sigmoid() * deviation * nodes
        else:
            probabilities = logits.sigmoid()
            mixture_logit = (probabilities @ weights).logit()[:, None]
            influence = probabilities * -mixture_logit
            if term == "mutual_information":
                influence += probabilities * logits - softplus(logits)
        influence = influence - influence[:, len(nodes) // 2, None]
        variances.append((influence - (influence @ weights)[:, None]).square_() @ weights)
    # A class with probability 0 gives NaN, and contributes nothing.
    return ((torch.cat(variances).view(log_odds.shape) * scales).nansum(0) / draw_count[0]).sqrt()
