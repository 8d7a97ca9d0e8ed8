"""The statistics that each family of distributions averages over draws, and the terms that follow from them.

Members are ``[..., parameters, positions]``. Statistics are relative to one reference member, so a small
spread gives small statistics and no catastrophic cancellation.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

import torch
from torch import Tensor, distributions

# Terms below this value have underflowed and are reported as 0.
UNDERFLOW = 1e-280
# Below this class count, reductions over classes vectorize only if the position axis is innermost.
MANY_CLASSES = 48


def copy_members(members: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """Return a copy in the memory layout that makes reductions over classes fast."""
    layout = torch.contiguous_format if members.shape[-2] < MANY_CLASSES else torch.preserve_format
    return members.to(dtype, copy=True, memory_format=layout)


def flush_underflow(term: Tensor) -> Tensor:
    """Set values below `UNDERFLOW`, including negative rounding errors, to 0."""
    return torch.threshold(term, UNDERFLOW, 0.0)


def _compute_log_ratio(value: Tensor, reference: Tensor) -> Tensor:
    """log(value / reference), at full relative precision when the two are close."""
    excess = (value - reference) / reference
    return torch.where(excess > -0.5, excess.clamp(min=-0.5).log1p(), (value / reference).log())


class Family(ABC):
    """The arithmetic of one family, around a reference member for each position."""

    dtype: ClassVar[torch.dtype] = torch.float64

    @abstractmethod
    def __init__(self, reference: Tensor) -> None: ...

    @abstractmethod
    def compute_statistics(self, members: Tensor) -> Iterable[Tensor]:
        """Yield the statistics of each draw. Each may be overwritten by the next."""

    @abstractmethod
    def compute_terms(self, *means: Tensor) -> dict[str, Tensor]:
        """The variance, the ``centroid`` (the geometric mixture's parameters) and the family's other terms.

        The centroid also serves as the ``geometric_mixture``, unless that is given. `means` may be
        overwritten.
        """

    @abstractmethod
    def compute_divergence(self, target: Tensor, centroid: Tensor) -> Tensor:
        """The bias against a distribution of this family."""

    @abstractmethod
    def compute_nll(self, outcome: Tensor, centroid: Tensor) -> Tensor:
        """The bias against an observed outcome: minus its log probability or density."""


class TorchFamily(Family):
    """A family that is passed and returned as a `torch.distributions` object."""

    distribution: ClassVar[type[distributions.Distribution]]
    parameters: ClassVar[tuple[str, ...]]

    def __init__(self, reference: Tensor) -> None:
        self.reference = copy_members(reference).unbind(-2)

    @classmethod
    def build_distribution(cls, parameters: Tensor, axis: int = -2) -> distributions.Distribution:
        named = dict(zip(cls.parameters, parameters.unbind(axis), strict=True))
        return cls.distribution(**named, validate_args=False)  # type: ignore[arg-type]

    def compute_divergence(self, target: Tensor, centroid: Tensor) -> Tensor:
        return flush_underflow(
            distributions.kl_divergence(self.build_distribution(target), self.build_distribution(centroid))
        )

    def compute_nll(self, outcome: Tensor, centroid: Tensor) -> Tensor:
        return -self.build_distribution(centroid).log_prob(outcome)


class Normal(TorchFamily):
    distribution = distributions.Normal
    parameters = ("loc", "scale")

    def compute_statistics(self, members: Tensor) -> tuple[Tensor, ...]:
        (loc, scale), (loc0, scale0) = copy_members(members).unbind(-2), self.reference
        log_precision = 2 * _compute_log_ratio(scale0, scale)
        precision, offset = log_precision.exp(), (loc - loc0) / scale0
        return log_precision, log_precision.expm1(), precision * offset, precision * offset**2

    def compute_terms(self, *means: Tensor) -> dict[str, Tensor]:
        (log_precision, excess, first, second), (loc0, scale0) = means, self.reference
        offset = first / (1 + excess)
        variance = (second - first * offset + (excess.log1p() - log_precision)) / 2
        centroid = torch.stack([loc0 + scale0 * offset, scale0 / (1 + excess).sqrt()], -2)
        return {"variance": flush_underflow(variance), "centroid": centroid}


class Poisson(TorchFamily):
    distribution = distributions.Poisson
    parameters = ("rate",)

    def __init__(self, reference: Tensor) -> None:
        self.rate = copy_members(reference).masked_fill(reference == 0, UNDERFLOW)

    def compute_statistics(self, members: Tensor) -> tuple[Tensor, ...]:
        rates = copy_members(members)
        return _compute_log_ratio(rates, self.rate), rates - self.rate

    def compute_terms(self, *means: Tensor) -> dict[str, Tensor]:
        log_ratio, excess = means
        variance = excess - self.rate * log_ratio.expm1()
        return {"variance": flush_underflow(variance.squeeze(-2)), "centroid": self.rate * log_ratio.exp()}

    def compute_divergence(self, target: Tensor, centroid: Tensor) -> Tensor:
        # torch's own formula gives NaN at a rate of 0.
        return flush_underflow(target.xlogy(target) - target.xlogy(centroid) + (centroid - target)).squeeze(
            -2
        )


class Gamma(TorchFamily):
    distribution = distributions.Gamma
    parameters = ("concentration", "rate")

    def compute_statistics(self, members: Tensor) -> tuple[Tensor, ...]:
        (shape, rate), (shape0, rate0) = copy_members(members).unbind(-2), self.reference
        step, excess = shape - shape0, (rate - rate0) / rate0
        return step, excess, self._compute_lgamma_remainder(step) - shape * _compute_log_ratio(rate, rate0)

    def compute_terms(self, *means: Tensor) -> dict[str, Tensor]:
        (step, excess, log_partition), (shape0, rate0) = means, self.reference
        variance = log_partition - self._compute_lgamma_remainder(step) + (shape0 + step) * excess.log1p()
        centroid = torch.stack([shape0 + step, rate0 * (1 + excess)], -2)
        return {"variance": flush_underflow(variance), "centroid": centroid}

    def _compute_lgamma_remainder(self, step: Tensor) -> Tensor:
        """lgamma minus its tangent at the reference shape; a series where the difference would cancel."""
        shape = self.reference[0]
        direct = (shape + step).lgamma() - shape.lgamma() - shape.digamma() * step
        series = step**2 * (
            shape.polygamma(1) + step * (shape.polygamma(2) + step * shape.polygamma(3) / 4) / 3
        )
        return torch.where(step.abs() < 1e-3 * shape, series / 2, direct)


TORCH_FAMILIES: tuple[type[TorchFamily], ...] = (Normal, Poisson, Gamma)
