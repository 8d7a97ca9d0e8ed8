"""Polynomial fits: their mean and band, and the bias-variance trade-off."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from biasvar.datasets.parabola import GRID, INPUTS, Array, evaluate_target
from biasvar.models.polynomials import Fit
from biasvar.plots.interactive import Interactive, create_slider
from biasvar.plots.style import BLUE, GREEN, GREY, LINE_STYLES, PURPLE, VERMILION, create_figure

# Narrower than the text, so that the labels stay legible on a phone.
WIDTH_INCHES = 5.4


def format_degree(fit: Fit) -> str:
    return str(fit.degree)


def format_penalty(fit: Fit) -> str:
    return "10" + f"{np.log10(fit.penalty):.0f}".translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))


def plot_single_fits(training_set: Array, curves: dict[int, Array]) -> Figure:
    """For each degree, a few fits, one a row. The first was made from `training_set`."""
    figure = create_figure(2.4, 6.4)
    panels = figure.subplots(1, len(curves), sharey=True)
    for axes, (degree, rows) in zip(panels, curves.items(), strict=True):
        _draw_target(axes)
        axes.plot(INPUTS, training_set, ".", color=GREY, label="one training set")
        axes.plot(GRID, rows[0], color=BLUE, label="its fit")
        others = axes.plot(GRID, rows[1:].T, color=BLUE, linewidth=0.7, alpha=0.35)
        others[0].set_label("fits to other sets")
        axes.set_title(f"degree {degree}")
        axes.label_outer()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def create_sweep_slider(
    fits: Sequence[Fit], name: str, label: Callable[[Fit], str], start: int
) -> Interactive:
    """A slider called `name` over the mean and the band of each of `fits`."""
    figure = create_figure(3.0, WIDTH_INCHES)
    axes = figure.subplots()
    _draw_target(axes)
    zeros = np.zeros_like(GRID)
    [mean] = axes.plot(GRID, zeros, color=BLUE, label="simulated mean")
    band = axes.fill_between(GRID, zeros, zeros, color=BLUE, alpha=0.25, linewidth=0)
    band.set_label("± one standard deviation")
    edges = axes.plot(GRID, zeros, GRID, zeros, color="black", linewidth=0.8, linestyle=":")
    edges[0].set_label("exact edges of the band")
    axes.legend(loc="upper center")

    def draw(index: int) -> Figure:
        simulated, exact = fits[index].simulated, fits[index].exact
        mean.set_ydata(simulated.mean)
        std = np.sqrt(simulated.pointwise_variance)
        band.set_data(GRID, simulated.mean - std, simulated.mean + std)
        for edge, sign in zip(edges, (-1, 1), strict=True):
            edge.set_ydata(exact.mean + sign * np.sqrt(exact.pointwise_variance))
        terms = f"squared bias {exact.squared_bias:.2g}, variance {exact.variance:.2g}"
        axes.set_title(f"{name} {label(fits[index])}: {terms}")
        return figure

    # Lay the figure out once: the axes must not move between frames.
    draw(start).draw_without_rendering()
    figure.set_layout_engine("none")
    alt = "The target, the mean of the fits and a band of one standard deviation around it"
    return create_slider(draw, [label(fit) for fit in fits], name=name, alt=alt, start=start)


def plot_terms(by_degree: Sequence[Fit], by_penalty: Sequence[Fit]) -> Figure:
    """The two terms and their sum along both sweeps: lines are exact and dots simulated."""
    figure = create_figure(3.0, 6.4)
    left, right = figure.subplots(1, 2, sharey=True)
    styles: dict[str, dict] = {
        "squared_bias": LINE_STYLES["bias"] | {"label": "squared bias"},
        "variance": LINE_STYLES["variance"] | {"label": "variance"},
        "error": {"color": GREY, "linestyle": "--", "label": "their sum"},
    }
    for axes, fits, setting in ((left, by_degree, "degree"), (right, by_penalty, "penalty")):
        positions = [getattr(fit, setting) for fit in fits]
        for term, style in styles.items():
            axes.plot(positions, [getattr(fit.exact, term) for fit in fits], **style)
            axes.plot(positions, [getattr(fit.simulated, term) for fit in fits], ".", color=style["color"])
    left.set(xlabel="degree", ylabel="mean over $x$ (units of $y^2$)", yscale="log")
    left.locator_params("x", integer=True)
    right.set(xlabel=r"penalty $\rho$, decreasing", xscale="log")
    right.invert_xaxis()
    figure.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def plot_trade_off(by_degree: Sequence[Fit], by_penalty: Sequence[Fit]) -> Figure:
    """Exact variance against exact squared bias along both sweeps."""
    figure = create_figure(3.4, WIDTH_INCHES)
    axes = figure.subplots()
    sweeps = (
        (by_degree, format_degree, "increasing degree", GREEN, "o-", (5, 3)),
        (by_penalty, format_penalty, "decreasing penalty", PURPLE, "s--", (-16, -14)),
    )
    for fits, label, name, color, line, offset in sweeps:
        points = np.array([(fit.exact.squared_bias, fit.exact.variance) for fit in fits])
        axes.plot(*points.T, line, color=color, markersize=4, label=name)
        for fit, point in list(zip(fits, points, strict=True))[::5]:
            axes.annotate(label(fit), point, offset, textcoords="offset points")
    axes.set(xlabel="squared bias (units of $y^2$)", ylabel="variance (units of $y^2$)")
    axes.set(xscale="log", yscale="log")
    axes.margins(0.1)
    axes.legend()
    return figure


def _draw_target(axes: Axes) -> None:
    axes.plot(GRID, evaluate_target(GRID), color=VERMILION, linestyle="--", label="target", zorder=3)
    axes.set(xlabel="input $x$", ylabel="output $y$", xlim=(0, 1), ylim=(-0.5, 1.25))
