"""What the printed book needs beyond Sphinx's LaTeX."""

from typing import Any, cast

from docutils import nodes
from sphinx import addnodes
from sphinx.transforms.post_transforms import SphinxPostTransform
from sphinx.util.texescape import escape

# About this many characters fit in a line of a table, and the gap between two columns takes this many.
LINE_CHARACTERS = 100
GAP_CHARACTERS = 3
# The width of a monospaced character, relative to the mean width of a character of text.
MONOSPACE_WIDTH = 1.4


class LatexLayoutTransform(SphinxPostTransform):
    """Give the PDF the site's parts and numbers, no folded code, and tables that fit the page."""

    default_priority = 199
    formats = ("latex",)

    def run(self, **_: Any) -> None:
        for cell in list(self.document.findall(nodes.container)):
            if cell.get("hide_mode") == "all":
                cell.clear()
            elif "input" in cell.get("hide_mode", ""):
                cell[:] = [part for part in cell.children if "cell_input" not in part["classes"]]
            if cell.get("nb_element") == "cell_code":
                # Otherwise the spaces after a displayed equation indent the next paragraph.
                cell.parent.insert(cell.parent.index(cell) + 1, _create_raw_latex(r"\par"))
        for table in self.document.findall(nodes.table):
            _fit_table(table)
        for box in list(self.document.findall(nodes.admonition)):
            if "proof" in box["classes"]:
                _add_proof_title(box)
            elif "dropdown" in box["classes"] and any(box.findall(nodes.literal_block)):
                box.parent.remove(box)
        self._number_chapters()
        self._make_front_page_a_chapter()

    def _number_chapters(self) -> None:
        """Theorems carry the site's chapter numbers, so LaTeX must skip the chapters that the site skips."""
        lists = self.env.get_doctree(self.config.root_doc).findall(addnodes.toctree)
        parts = {toc["includefiles"][0]: toc["caption"] for toc in lists if toc["caption"]}
        for page in self.document.findall(addnodes.start_of_file):
            name = page["docname"]
            part = rf"\setcounter{{secnumdepth}}{{-2}}\part{{{escape(parts[name])}}}" if name in parts else ""
            depth = 0 if name in self.env.toc_secnumbers else -2
            page.insert(0, _create_raw_latex(rf"{part}\setcounter{{secnumdepth}}{{{depth}}}"))

    def _make_front_page_a_chapter(self) -> None:
        """Sphinx spends the front page's title on the cover, which would make its sections chapters."""
        front = next(self.document.findall(nodes.section))
        title, *rest = front.children
        lists = [node for node in rest if "toctree-wrapper" in cast(nodes.Element, node)["classes"]]
        text = [node for node in rest if node not in lists]
        overview = nodes.section("", nodes.title("", "Overview"), *text)
        front[:] = [title, _create_raw_latex(r"\setcounter{secnumdepth}{-2}"), overview, *lists]


def _create_raw_latex(source: str) -> nodes.raw:
    return nodes.raw("", source, format="latex")


def _add_proof_title(box: nodes.admonition) -> None:
    """Every printed box has a title bar, which sphinx-proof leaves empty. Move the word "Proof" there."""
    opening = next(box.findall(nodes.Text))
    opening.parent.replace(opening, nodes.Text(opening.removeprefix("Proof. ")))
    box.insert(0, nodes.title("", "Proof"))


def _pad_monospaced_text(entry: nodes.Node) -> str:
    """The text of a table entry, with each word of code padded to its printed width."""
    return "".join(
        " ".join(word.ljust(round(MONOSPACE_WIDTH * len(word)), "_") for word in text.split())
        if isinstance(text.parent, nodes.literal)
        else text
        for text in entry.findall(nodes.Text)
    )


def _fit_table(table: nodes.table) -> None:
    rows = [[_pad_monospaced_text(entry) for entry in row.children] for row in table.findall(nodes.row)]
    columns = list(zip(*rows, strict=True))
    max_widths = [max(map(len, column)) for column in columns]
    available_width = LINE_CHARACTERS - GAP_CHARACTERS * len(columns)
    if sum(max_widths) <= available_width:
        return
    # Each column gets its longest word, and a share of the rest in proportion to its text.
    min_widths = [max(map(len, " ".join(column).split()), default=1) for column in columns]
    excess = [maximum - minimum for maximum, minimum in zip(max_widths, min_widths, strict=True)]
    scale = max(available_width - sum(min_widths), 0) / max(sum(excess), 1)
    for spec, minimum, excess_width in zip(table.findall(nodes.colspec), min_widths, excess, strict=True):
        spec["colwidth"] = minimum + round(scale * excess_width) + GAP_CHARACTERS
    # Only a longtable can run on to another page.
    table["classes"] += ["colwidths-given", "longtable"]
