"""The result of a decomposition."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from biasvar.core.categorical import Categorical
from biasvar.core.errors import StandardErrors, check_term, select_positions
from biasvar.core.families import TORCH_FAMILIES, Family, TorchFamily
from biasvar.core.predictions import as_tensor, unpack_distribution
from biasvar.core.summary import Summary
from biasvar.core.sums import MIXTURES, TERMS, Tensors


@dataclass(frozen=True, repr=False, eq=False)
class Decomposition:
    """Expected divergence from the target = bias + variance + irreducible, at every position.

    Terms are float64 tensors in nats, shaped ``[batch, ...]``. One that does not apply is ``None``.
    Every term is NaN at padding. ``len(d)`` and ``d[index]`` work as for a term, and the mixtures and
    standard errors follow; a mixture keeps its classes on axis 1.

    Attributes
    ----------
    bias
        The divergence from the (mean) target to the geometric mixture. NaN where the target is ignored.
    variance
        The mean divergence from the geometric mixture to a member. Needs no target.
    irreducible
        The mutual information between the outcome and a random target; 0 for a fixed one.
    entropy
        The entropy of the arithmetic mixture.
    mutual_information
        The mutual information between the outcome and the member.
    geometric_mixture
        Probabilities ``[batch, classes, ...]``; for regression, a distribution of the members' family.
    arithmetic_mixture
        Probabilities ``[batch, classes, ...]``; ``None`` for regression.
    draws
        How many members were averaged; ``None`` for a single-pass estimate.
    stderr
        Their :class:`StandardErrors`; ``None`` for a single-pass estimate.
    sampled_modules
        The qualified names of the modules that were sampled; ``None`` for :func:`decompose`.
    """

    variance: Tensor
    geometric_mixture: Any = None
    bias: Tensor | None = None
    irreducible: Tensor | None = None
    entropy: Tensor | None = None
    mutual_information: Tensor | None = None
    arithmetic_mixture: Tensor | None = None
    draws: int | None = None
    stderr: StandardErrors | None = None
    sampled_modules: tuple[str, ...] | None = None

    @property
    def loss(self) -> Tensor | None:
        """The sum of the three terms. For labels, it is a member's mean cross-entropy."""
        if self.bias is None or self.irreducible is None:
            return None
        return self.bias + self.variance + self.irreducible

    def mean(self, term: str, where: Any = None) -> float:
        """The mean of a term over the positions that have a target, or over all if none has.

        With a mask `where`, the mean over the selected positions at which the term is not NaN.
        """
        return float(self._select_values(term, where).nanmean())

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Decomposition":
        """The same result on `device`."""
        move = partial(Tensor.to, device=torch.device(device), non_blocking=non_blocking)
        return self._map_tensors(move, move)

    def to_dataframe(self) -> Any:
        """A pandas table of the terms and their standard errors, with a row for each unpadded position."""
        import pandas as pd

        columns = {term: v for term in (*TERMS, "loss") if (v := getattr(self, term)) is not None}
        if self.stderr:
            columns |= {f"{term}_stderr": getattr(self.stderr, term) for term in columns}
        shape = self.variance.shape or (1,)
        names = ["input", *(f"axis_{axis}" for axis in range(1, len(shape)))]
        index = pd.MultiIndex.from_product([range(size) for size in shape], names=names)
        arrays = {name: values.numpy(force=True).ravel() for name, values in columns.items()}
        table = pd.DataFrame(arrays, index if len(shape) > 1 else index.get_level_values(0))
        return table.dropna(subset="variance")

    @staticmethod
    def concatenate(results: Iterable["Decomposition"]) -> "Decomposition":
        """Join results along the batch axis. Shorter sequences are padded with NaN."""
        results = list(results)
        if not results:
            raise ValueError("results must hold at least one Decomposition")
        families, parts = zip(*(result._to_summary() for result in results), strict=True)
        for description, values in {
            "number of draws": [result.draws for result in results],
            "family": [family.__name__ for family in families],
            "terms and mixtures": [tuple(part.terms) for part in parts],
            "number of classes": [
                r.arithmetic_mixture.shape[1:2] for r in results if r.arithmetic_mixture is not None
            ],
        }.items():
            if len(set(values)) > 1:
                raise ValueError(
                    f"results must have the same {description}; got {list(dict.fromkeys(values))}"
                )
        names = tuple(dict.fromkeys(name for result in results for name in result.sampled_modules or ()))
        summary, first = Summary.concatenate(list(parts)), results[0]
        get_statistics = summary.get_error_statistics if first.stderr else None
        return build_result(families[0], summary.terms, first.draws, get_statistics, names or None)

    def __len__(self) -> int:
        return len(self.variance)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> "Decomposition":
        if hasattr(index, "__array__"):
            index = as_tensor(index, "index").to(self.variance.device)
        ranges = [torch.arange(size, device=self.variance.device) for size in self.variance.shape]
        coordinates = tuple(grid[index] for grid in torch.meshgrid(*ranges, indexing="ij"))

        def select_term(values: Tensor) -> Tensor:
            if values.ndim == self.variance.ndim:
                return values[coordinates]
            selected = values.movedim(1, -1)[coordinates]
            return selected.movedim(-1, min(1, selected.ndim - 1))

        return self._map_tensors(
            select_term, lambda statistic: statistic.movedim(0, -1)[coordinates].movedim(-1, 0)
        )

    def __repr__(self) -> str:
        lines = ["  {:<20}{:>11}{:>12}{:>11}".format(*row).rstrip() for row in self._format_rows()]
        return "\n".join([self._format_title(), *lines, *self._format_notes()])

    def _repr_html_(self) -> str:
        def format_row(row: tuple[str, ...], tag: str) -> str:
            return "<tr>" + "".join(f'<{tag} style="padding: 0.2em 0.7em">{c}</{tag}>' for c in row) + "</tr>"

        header, *rows = self._format_rows()
        body = "".join(format_row(row, "td") for row in rows)
        table = f"<table><thead>{format_row(header, 'th')}</thead><tbody>{body}</tbody></table>"
        return f"<p>{self._format_title()}</p>{table}" + "".join(f"<p>{n}</p>" for n in self._format_notes())

    def _select_values(self, term: str, where: Any = None) -> Tensor:
        values = check_term(term, getattr(self, term, None))
        return select_positions(
            values[None], where, None if self.irreducible is None else self.irreducible[None]
        )

    def _to_summary(self) -> tuple[type[Family], Summary]:
        terms = {name: v for name in (*TERMS, *MIXTURES) if (v := getattr(self, name)) is not None}
        family: type[Family] = Categorical
        if not isinstance(self.geometric_mixture, Tensor | None):
            parameters, prediction_format = unpack_distribution(self.geometric_mixture)
            family = prediction_format.family
            terms["geometric_mixture"] = parameters.movedim(-1, min(1, parameters.ndim - 1))
        statistics = self.stderr._statistics if self.stderr else {}
        return family, Summary(terms, statistics.copy, self.draws or 0)

    def _map_tensors(
        self, map_term: Callable[[Tensor], Tensor], map_statistic: Callable[[Tensor], Tensor]
    ) -> "Decomposition":
        family, summary = self._to_summary()
        result = build_result(family, {name: map_term(values) for name, values in summary.terms.items()})
        statistics = {name: map_statistic(values) for name, values in summary.get_error_statistics().items()}
        stderr = self.stderr and StandardErrors(statistics.copy)
        return replace(result, draws=self.draws, stderr=stderr, sampled_modules=self.sampled_modules)

    def _format_title(self) -> str:
        source = "a single pass" if self.draws is None else f"{self.draws} draw{'s' * (self.draws != 1)}"
        return f"Decomposition of shape {list(self.variance.shape)} from {source}, in nats"

    def _format_rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("term", "mean", "std. error", "median")]
        for term in TERMS:
            if getattr(self, term) is not None:
                values = self._select_values(term)
                error = self.stderr.mean(term) if self.stderr else math.nan
                numbers = f"{values.nanmean():.3g}", "" if math.isnan(error) else f"{error:.2g}"
                rows.append((term.replace("_", " "), *numbers, f"{values.nanmedian():.3g}"))
        return rows

    def _format_notes(self) -> list[str]:
        count, total = int(self._select_values("variance").isnan().logical_not().sum()), self.variance.numel()
        notes = [f"Over {count:,} of {total:,} positions; the rest are ignored or padding."] * (count < total)
        for term in ("bias", "variance"):
            if getattr(self, term) is not None and (infinite := int(self._select_values(term).isinf().sum())):
                notes.append(f"The {term} is infinite at {infinite:,} of {count:,} positions.")
        if any("infinite" in note for note in notes):
            notes.append("The cause is a probability of exactly 0 in some member.")
        return notes


def build_result(
    family: type[Family],
    terms: Tensors,
    draws: int | None = None,
    get_error_statistics: Callable[[], Tensors] | None = None,
    sampled_modules: tuple[str, ...] | None = None,
) -> Decomposition:
    """Return the result for `terms` in the layout of `Summary.terms`."""
    fields: dict[str, Any] = dict(terms)
    if issubclass(family, TorchFamily) and (parameters := terms.get("geometric_mixture")) is not None:
        fields["geometric_mixture"] = family.build_distribution(parameters, min(1, parameters.ndim - 1))
    stderr = StandardErrors(get_error_statistics) if get_error_statistics else None
    return Decomposition(**fields, draws=draws, stderr=stderr, sampled_modules=sampled_modules)


# Stored results name this module for both classes. `torch.load` accepts only registered classes by default.
StandardErrors.__module__ = __name__
torch.serialization.add_safe_globals(
    [Decomposition, StandardErrors, *(family.distribution for family in TORCH_FAMILIES)]
)
