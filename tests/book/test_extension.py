"""A small book, built with the real configuration, as a site and as LaTeX."""

import re
import shutil
from pathlib import Path

import nbformat
import pytest
from bs4 import BeautifulSoup
from click.testing import CliRunner
from jupyter_book.cli.main import build
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from biasvar.book.execute import KERNEL
from biasvar.plots.interactive import Interactive
from biasvar.plots.style import create_figure

ROOT = Path(__file__).parents[2]
TOC = """
format: jb-book
root: index
parts:
  - {caption: Before, chapters: [file: plain]}
  - {caption: Theory, numbered: 1, chapters: [file: chapter]}
  - {caption: Look-up, chapters: [file: references]}
"""
PROSE = r"""
# Chapter

The gap is {glue:text}`gap`; see {eq}`eq-a`, {prf:ref}`thm-a`, {numref}`fig-a`, {ref}`plain` and
{cite:t}`brofos2019`. It has $a_1 * b_2$ and \<b\>.

```{prf:theorem} Named
:label: thm-a
Then

$$
a =
b
$$ (eq-a)
```

```{prf:proof}
Plainly.
```

```{admonition} Solution
:class: dropdown
Folded.
```

````{admonition} To copy
:class: dropdown
```bibtex
@misc{copied}
```
````
"""
WIDE_TABLE = "| claim | n |\n| --- | --- |\n| {ref}`plain` " + "many words " * 30 + "| 1 |"


def cell(source, data=None, output_metadata=None, **metadata):
    outputs = [new_output("display_data", data, metadata=output_metadata or {})] if data else []
    return new_code_cell(source, outputs=outputs, metadata=metadata)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    book = tmp_path_factory.mktemp("book")
    shutil.copy(ROOT / "_config.yml", book)
    shutil.copytree(ROOT / "chapters/bibliography", book / "chapters/bibliography")
    (book / "_toc.yml").write_text(TOC)
    (book / "index.md").write_text("# Front\n\nWelcome.\n\n## Ways in\n\nRead.\n")
    (book / "plain.md").write_text("(plain)=\n# A plain page\n")
    (book / "references.md").write_text("# References\n\n```{bibliography}\n```\n")
    prefix = "application/papermill.record/"
    cells = [
        cell("removed = 1", tags=["remove-cell"]),
        new_markdown_cell(PROSE),
        cell(
            "folded = 2",
            {f"{prefix}text/plain": "'0.12'"},
            {"scrapbook": {"name": "gap", "mime_prefix": prefix}},
            tags=["hide-input"],
        ),
        cell("adjacent = 3", {"text/plain": "3"}, tags=["hide-input"]),
        cell("separate = 4", tags=["hide-cell"]),
        cell(
            "picture",
            Interactive("<i>moving</i>", create_figure(0.2, 0.2))._repr_mimebundle_(),
            mystnb={"figure": {"name": "fig-a", "caption": "A gap of {glue:text}`gap`."}},
        ),
        cell("table", {"text/markdown": WIDE_TABLE, "text/plain": WIDE_TABLE}),
        cell("entry", {"text/markdown": "Generated, see {ref}`plain`."}, tags=["remove-input"]),
    ]
    metadata = {"kernelspec": KERNEL, "language_info": {"name": "python"}}
    nbformat.write(new_notebook(cells=cells, metadata=metadata), book / "chapter.ipynb")
    for builder in ("html", "latex"):
        result = CliRunner().invoke(build, [str(book), "--builder", builder, "-W", "-n"])
        assert result.exit_code == 0, result.output
    return book / "_build"


@pytest.fixture(scope="module")
def download(built):
    return nbformat.read(built / "html/_sources/chapter.ipynb", as_version=4)


@pytest.fixture(scope="module")
def latex(built):
    return (built / "latex/book.tex").read_text()


@pytest.mark.parametrize(
    "expected",
    [
        "The gap is 0.12; see (1.1), Theorem 1.1, Fig. 1.1, *A plain page* and\nBrofos *et al.* [2019].",
        "It has $a_1 * b_2$ and &lt;b>.",
        "> **Theorem 1.1 (Named)**\n>\n> Then\n>\n> $$a = b \\tag{1.1}$$",
        "> Proof. Plainly.",
        "Generated, see *A plain page*.",
        "<details><summary>Solution</summary>\n\nFolded.\n\n</details>",
        "## References\n\n- James Brofos",
    ],
)
def test_export_resolves_myst(download, expected):
    assert any(expected in cell.source for cell in download.cells if cell.cell_type == "markdown")


def test_export_keeps_code_order_and_hidden_cells(download):
    code = [cell for cell in download.cells if cell.cell_type == "code"]
    assert [cell.source for cell in code] == [
        "removed = 1",
        "folded = 2",
        "adjacent = 3",
        "separate = 4",
        "picture",
        "table",
        "%%capture\nentry",
    ]
    assert ["jupyter" in cell.metadata for cell in code] == [True] * 4 + [False, False, True]
    _, quoted, _, _, picture, table, entry = code
    assert quoted.outputs == entry.outputs == []
    assert "<i>moving</i>" in picture.outputs[0].data["text/html"]
    assert download.cells[download.cells.index(picture) + 1].source == "**Fig. 1.1** A gap of 0.12."
    assert "| *A plain page* many words" in table.outputs[0].data["text/markdown"]


def test_consecutive_hidden_inputs_share_toggle(built):
    page = BeautifulSoup((built / "html/chapter.html").read_text("utf-8"), "html.parser")
    sources = [[code.text.strip() for code in toggle.select("pre")] for toggle in page.select("details.hide")]
    assert sources == [["folded = 2", "adjacent = 3"], ["separate = 4"]]


def test_pdf_keeps_solutions_and_omits_collapsed_code(latex):
    assert "Folded." in latex and "copied" not in latex


def test_pdf_has_static_image_and_no_hidden_code(latex):
    assert r"\sphinxincludegraphics" in latex and "moving" not in latex
    assert "{picture}" in latex and "{folded}" not in latex


def test_pdf_numbering_matches_site(latex):
    chapters = re.findall(r"secnumdepth\}\{(-?\d)\}\s*(?:\\sphinxstepscope\s*)?\\chapter\{([^}]*)", latex)
    assert chapters == [("-2", "Overview"), ("-2", "A plain page"), ("0", "Chapter"), ("-2", "References")]
    assert re.findall(r"\\part\{(\w+)", latex) == ["Before", "Theory", "Look"]


def test_wide_table_wraps_long_column(latex):
    wide, narrow = map(int, re.findall(r"\\X\{(\d+)\}\{\d+\}", latex))
    assert wide > 10 * narrow
