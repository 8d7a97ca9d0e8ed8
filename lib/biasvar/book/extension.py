"""The book's Sphinx extension: downloads, the index for search and previews, and the layout of the PDF."""

from itertools import pairwise
from pathlib import Path

import nbformat
from docutils import nodes
from myst_nb.sphinx_ import HideCodeCellNode
from sphinx.application import Sphinx
from sphinx.util.typing import ExtensionMetadata

from biasvar.book import source_links
from biasvar.book.notebook_export import CELL_CLASS, export_notebook
from biasvar.book.pdf import LatexLayoutTransform
from biasvar.book.site_index import write_site_index


def setup(app: Sphinx) -> ExtensionMetadata:
    app.connect("config-inited", source_links.configure_addresses)
    app.connect("doctree-read", _mark_cells)
    app.connect("doctree-resolved", _merge_code_toggles)
    app.connect("doctree-resolved", source_links.add_bibtex_urls)
    # The theme creates its header buttons at priority 501.
    app.connect("html-page-context", source_links.add_archive_button, priority=502)
    app.connect("build-finished", _write_site_files)
    # Search results and link previews need MathJax on pages that have no equation of their own.
    app.set_html_assets_policy("always")
    app.add_post_transform(LatexLayoutTransform)
    return {"parallel_read_safe": True, "parallel_write_safe": True}


def _mark_cells(_: Sphinx, doctree: nodes.document) -> None:
    for cell in doctree.findall(nodes.container):
        if cell.get("nb_element") == "cell_code":
            cell["classes"].append(f"{CELL_CLASS}{cell['cell_index']}")


def _merge_code_toggles(_: Sphinx, doctree: nodes.document, _page: str) -> None:
    """Give consecutive hidden inputs one toggle, unless an output lies between them."""
    toggles = [toggle for toggle in doctree.findall(HideCodeCellNode) if "above-input" in toggle["classes"]]
    # myst-nb sets no parent on the toggle of a wholly hidden cell.
    for first, second in pairwise(toggle for toggle in toggles if toggle.parent is not None):
        cell = first.parent
        has_output = any(part.children for part in cell.children if part is not first)
        if cell.next_node(descend=False, siblings=True) is second.parent and not has_output:
            second[:0] = first.children
            cell.parent.remove(cell)


def _write_site_files(app: Sphinx, error: Exception | None) -> None:
    if error or app.builder.name != "html":
        return
    _export_notebooks(app)
    write_site_index(app.outdir, [f"{name}.html" for name in sorted(app.env.found_docs)])
    source_links.write_source_archive(app.outdir)


def _export_notebooks(app: Sphinx) -> None:
    """Replace the copies of the sources, which are what the theme's download button serves."""
    for name in app.env.found_docs:
        source = Path(app.env.doc2path(name))
        if source.suffix == ".ipynb":
            page = (app.outdir / f"{name}.html").read_text("utf-8")
            notebook = export_notebook(nbformat.read(source, as_version=4), page)
            nbformat.write(notebook, app.outdir / "_sources" / f"{name}.ipynb")
