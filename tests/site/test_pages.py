"""Every page of the built site, at phone width."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

CHAPTERS = Path(__file__).parents[2] / "chapters"
PAGES = sorted(path.stem for path in CHAPTERS.iterdir() if path.suffix in {".ipynb", ".md"})

# A role that leaks into a page loses its backticks, so there its name alone gives it away.
RAW_IN_PROSE = re.compile(r"\\[A-Za-z(\[]|\$|`|\{(?:glue|cite|prf|ref|numref|eq|doc)\b")
GET_PROSE = """article => {
  const copy = article.cloneNode(true);
  copy.querySelectorAll("pre, code, script, style, mjx-container").forEach(part => part.remove());
  return copy.textContent;
}"""
# The theme hides what overflows the article, so the page's own width would not show it.
FIND_OVERFLOWING = """article => {
  const scrolls = part => ["auto", "scroll"].includes(getComputedStyle(part).overflowX);
  const isClipped = part => part !== article && (scrolls(part) || isClipped(part.parentElement));
  return [...article.querySelectorAll("*:not(mjx-container *)")]
    .filter(part => part.getBoundingClientRect().right > innerWidth + 1 && !isClipped(part.parentElement))
    .map(part => part.outerHTML.slice(0, 120));
}"""
FIND_CLIPPED_WITHOUT_CUE = """article => [...article.querySelectorAll("*:not(mjx-container *)")]
  .filter(part => part.matches("table, mjx-container, :has(table, mjx-container)"))
  .filter(part => part.scrollWidth > part.clientWidth + 2 && getComputedStyle(part).overflowX !== "visible")
  .filter(part => getComputedStyle(part).maskImage === "none" || part.tabIndex !== 0)
  .map(part => part.outerHTML.slice(0, 120))"""
FIND_WRAPPED_PUNCTUATION = """formulas => formulas.filter(formula => {
  const text = formula.nextSibling;
  if (text?.nodeType !== Node.TEXT_NODE || !/^[.,;:]/.test(text.data)) return false;
  const range = new Range();
  range.setStart(text, 0);
  range.setEnd(text, 1);
  return range.getBoundingClientRect().left < formula.getBoundingClientRect().right - 5;
}).map(formula => formula.parentElement.textContent)"""


@pytest.fixture(scope="module", params=PAGES)
def visit(open_page, request):
    with open_page(f"chapters/{request.param}.html") as visit:
        yield visit


def test_no_external_or_failed_requests(visit):
    assert visit.external_requests == []
    assert visit.failed_requests == []


def test_scripts_run_without_error(visit):
    # Jupyter Book declares this constant twice on every page, for a feature that the book does not use.
    assert [error for error in visit.errors if "THEBE_JS_URL" not in error] == []


def test_every_equation_is_rendered(visit):
    assert visit.page.locator("article .math:not(:has(mjx-container))").all_text_contents() == []
    # MathJax shows an unknown command in red, and does not count it as an error.
    assert visit.page.locator("mjx-merror, mjx-assistive-mml [mathcolor=red]").all_text_contents() == []


def test_prose_has_no_raw_latex_or_role(visit):
    prose = visit.page.locator("article.bd-article").evaluate(GET_PROSE)
    assert [line for line in prose.splitlines() if RAW_IN_PROSE.search(line)] == []


def test_page_fits_phone_width(visit):
    assert visit.page.evaluate("document.documentElement.scrollWidth") <= visit.page.viewport_size["width"]
    assert visit.page.locator("article.bd-article").evaluate(FIND_OVERFLOWING) == []


def test_clipped_tables_and_equations_have_scroll_cue(visit):
    visit.page.evaluate("async () => { for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame) }")
    assert visit.page.locator("article.bd-article").evaluate(FIND_CLIPPED_WITHOUT_CUE) == []


def test_short_inline_equations_have_no_scroll_cue(visit):
    widths = visit.page.locator("span.is-scrollable").evaluate_all("spans => spans.map(s => s.clientWidth)")
    assert [width for width in widths if 0 < width < 100] == []


def test_punctuation_stays_on_line_of_formula(visit):
    assert visit.page.locator("article span.math").evaluate_all(FIND_WRAPPED_PUNCTUATION) == []


def test_images_have_alt_text(visit):
    # Sphinx fills a missing description with the file's name.
    texts = visit.page.locator("article img").evaluate_all("images => images.map(image => image.alt)")
    assert [text for text in texts if " " not in text.strip()] == []


def test_sidebar_opens_at_phone_width(visit):
    link = visit.page.locator(".bd-sidebar-primary a.reference").first
    expect(link).not_to_be_in_viewport()
    visit.page.locator("button.primary-toggle:visible").click()
    expect(link).to_be_in_viewport()
    visit.page.keyboard.press("Escape")
