"""What a chapter calls: to start a run, to glue values into its prose, and to show a table."""

import ast
import html
from collections.abc import Iterable
from itertools import pairwise

import pandas as pd
from IPython import get_ipython
from IPython.display import HTML, display
from matplotlib_inline.backend_inline import set_matplotlib_formats
from myst_nb import glue

from biasvar.harness.run import Run
from biasvar.harness.verdicts import Claim

if get_ipython():
    # Figures made without pyplot have no display format until one is chosen.
    set_matplotlib_formats("png")


def start_run(profile: str, retrain: bool = False, seed: int = 0) -> Run:
    """Start an experiment chapter's run, with a banner unless it is the one that the prose describes."""
    if shell := get_ipython():
        reject_unknown_parameters(shell.user_ns["In"])
    run = Run(profile, retrain, seed)
    if not run.is_stored:
        description = f"the {profile} profile" + (", retrained" if retrain else "")
        caveat = " Its data is small or generated and supports no finding." if profile == "builtin" else ""
        text = (
            f"This page ran under {description}.{caveat} The figures and numbers are this run's, "
            f"but the prose describes the stored run. Results are kept in {run.work_directory} "
            "and reused until you delete it."
        )
        _show_banner("Not the stored run", text)
    return run


def reject_unknown_parameters(cells: Iterable[str]) -> None:
    """Raise if the cell that papermill injected sets a name that the cell before it does not."""
    for previous, cell in pairwise(cells):
        if cell.startswith("# Parameters\n"):
            declared = _find_assigned_names(previous)
            if unknown := sorted(_find_assigned_names(cell) - declared):
                raise ValueError(
                    f"unknown parameter {unknown[0]}; this chapter has {', '.join(sorted(declared))}"
                )


def has_stored_settings(**settings: tuple[object, object]) -> bool:
    """Whether each ``(value, stored_value)`` pair is equal. If not, a banner names the parameters."""
    changes = ", ".join(f"{name} = {value}" for name, (value, stored) in settings.items() if value != stored)
    if changes:
        text = (
            f"The code on this page uses {changes}, so its results are not compared with the stored tables. "
            "Results over three seeds, the verdicts and the prose keep the stored settings."
        )
        _show_banner("Not the stored settings", text)
    return not changes


def glue_values(**texts: str) -> None:
    """Pass rounded values to the prose: ``glue_values(gap=f"{gap:.3f}")`` serves {glue:text}`gap`."""
    for name, text in texts.items():
        if not isinstance(text, str):
            raise TypeError(f"round {name} into a string first: stored outputs are compared digit by digit")
        glue(name, text, display=False)


def show_table(table: pd.DataFrame, index: bool = False) -> None:
    """Show a table whose values are already rounded, in a form that suits the site, the PDF and nbval."""
    flat = table.reset_index() if index else table
    rows = [list(flat.columns), ["---"] * flat.shape[1], *flat.to_numpy(object).tolist()]
    text = "\n".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |" for row in rows)
    display({"text/markdown": text, "text/plain": text}, raw=True)


def show_verdicts(claims: Iterable[Claim]) -> None:
    rows = [(claim.statement, claim.verdict) for claim in claims]
    show_table(pd.DataFrame(rows, columns=["Claim", "Verdict"]))


def _show_banner(title: str, text: str) -> None:
    heading = f'<p class="admonition-title">{title}</p>'
    display(HTML(f'<div class="admonition warning">{heading}<p>{html.escape(text)}</p></div>'))


def _find_assigned_names(source: str) -> set[str]:
    nodes = ast.walk(ast.parse(source))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
