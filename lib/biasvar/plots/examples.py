"""Figures for the example models of the chapter on a reader's own model."""

from matplotlib.figure import Figure
from torch import Tensor

from biasvar import Decomposition
from biasvar.plots.style import AXIS_LABELS, BLUE, GREY, LINE_STYLES, VERMILION, create_figure


def plot_bias_against_variance(result: Decomposition, is_correct: Tensor) -> Figure:
    assert result.bias is not None
    figure = create_figure(3.2, 5.4)
    axes = figure.subplots()
    for mask, label, color, marker in [
        (is_correct, "correct", BLUE, "."),
        (~is_correct, "misclassified", VERMILION, "x"),
    ]:
        axes.scatter(
            result.variance[mask], result.bias[mask], 18, color, marker=marker, label=label, alpha=0.7
        )
    axes.set(xlabel=AXIS_LABELS["variance"], ylabel=AXIS_LABELS["bias"], xscale="log")
    axes.legend(loc="upper left")
    return figure


def plot_pixel_maps(image: Tensor, result: Decomposition) -> Figure:
    """The first image of a batch, and its terms."""
    figure = create_figure(2.5)
    first, *others = panels = figure.subplots(1, 4)
    figure.colorbar(first.imshow(image, cmap="gray"), location="bottom", label="input (brightness)")
    for axes, term in zip(others, ("bias", "variance", "entropy"), strict=True):
        figure.colorbar(
            axes.imshow(getattr(result, term)[0], vmin=0), location="bottom", label=AXIS_LABELS[term]
        )
    for axes in panels:
        axes.set_axis_off()
    return figure


def plot_regression_curves(x: Tensor, y: Tensor, grid: Tensor, result: Decomposition) -> Figure:
    figure = create_figure(2.8, 6.2)
    fit_axes, variance_axes = figure.subplots(1, 2, sharex=True)
    fit_axes.plot(x, y, ".", color=GREY, markersize=4, label="training points")
    fit_axes.plot(grid, result.geometric_mixture.mean, color=VERMILION, label="mean of the mixture")
    fit_axes.set(xlabel="input", ylabel="outcome")
    variance_axes.plot(grid, result.variance, **LINE_STYLES["variance"])
    variance_axes.axvspan(
        float(x.min()), float(x.max()), color=GREY, alpha=0.12, linewidth=0, label="training range"
    )
    variance_axes.set(xlabel="input", ylabel=AXIS_LABELS["variance"], yscale="log")
    figure.legend(loc="outside upper center", ncols=3)
    return figure
