"""The site's interactive parts, with a pointer, touch and the keyboard."""

import re

import pytest
from playwright.sync_api import expect


def get_slider_state(slider):
    image = slider.locator("img:visible")
    assert image.evaluate("image => image.naturalWidth") > 0
    return image.get_attribute("src"), slider.locator("output").inner_text()


def test_slider_updates_its_image_and_label(open_page):
    with open_page("chapters/squared-error.html") as visit:
        sliders = visit.page.locator(".slider").all()
        assert len(sliders) == 2

        for moved, other in (sliders, sliders[::-1]):
            (image, label), other_state = get_slider_state(moved), get_slider_state(other)
            moved.locator("input").press("ArrowRight")
            new_image, new_label = get_slider_state(moved)
            assert new_image != image and new_label != label
            assert get_slider_state(other) == other_state


def test_latent_map_responds_to_pointer(open_page):
    with open_page("chapters/latent-space.html") as visit:
        image = visit.page.locator(".latent-map img, .latent-map canvas").first
        box = image.bounding_box()
        readings = []
        for fraction in (0.35, 0.6):
            image.hover(position={"x": fraction * box["width"], "y": fraction * box["height"]}, force=True)
            readings.append(" ".join(visit.page.locator(".latent-map output").all_inner_texts()))
        assert readings[0] != readings[1]
        assert all(re.search(r"\d", reading) and "NaN" not in reading for reading in readings)


def test_slider_matches_its_image_after_back_navigation(open_page):
    with open_page("chapters/squared-error.html") as visit:
        slider = visit.page.locator(".slider").first
        slider.locator("input").press("End")
        visit.page.goto(visit.page.url.replace("squared-error", "references"))
        visit.page.go_back()
        # Chromium restores form controls shortly after the load event.
        visit.page.wait_for_timeout(500)
        frame = slider.locator("img").nth(int(slider.locator("input").input_value()))
        expect(frame).to_be_visible()
        expect(slider.locator("output")).to_have_text(frame.get_attribute("data-label"))


def test_figure_enlarges_on_tap_and_enter(open_page):
    with open_page("chapters/bernoulli.html", has_touch=True) as visit:
        image, enlarged = visit.page.locator("article img").first, visit.page.locator("dialog[open] img")
        image.tap()
        assert enlarged.bounding_box()["width"] > 1.5 * image.bounding_box()["width"]
        visit.page.get_by_role("button", name="Close").tap()
        expect(enlarged).to_have_count(0)
        image.press("Enter")
        expect(enlarged).to_be_visible()
        visit.page.keyboard.press("Escape")
        expect(enlarged).to_have_count(0)
        expect(image).to_be_focused()


def test_drawer_closes_on_section_link(open_page):
    with open_page("chapters/bernoulli.html") as visit:
        visit.page.locator("button.secondary-toggle:visible").click()
        link = visit.page.locator("dialog[open] a.nav-link").nth(2)
        anchor = link.get_attribute("href")
        link.click()
        expect(visit.page.locator("dialog[open]")).to_have_count(0)
        expect(visit.page.locator(f"{anchor} > h2")).to_be_in_viewport()


def test_proof_index_is_legible_in_dark_theme(open_page):
    with open_page("prf-prf.html", color_scheme="dark") as visit:
        heading = visit.page.locator("tr.cap").first
        text, background = (
            sum(map(int, re.findall(r"\d+", heading.evaluate(f"row => getComputedStyle(row).{name}"))[:3]))
            for name in ("color", "backgroundColor")
        )
        assert text > 4 * background


@pytest.mark.parametrize(
    ("href", "expected_text", "has_math"),
    [
        ("decomposition.html#thm-", "Theorem 2.", True),
        ("#equation-", "(5.", True),
        ("references.html#", "Brofos", False),
    ],
)
def test_link_preview_on_hover_and_focus(open_page, href, expected_text, has_math):
    name = "estimation" if href == "#equation-" else "index"
    with open_page(f"chapters/{name}.html", width=1280) as visit:
        link = visit.page.locator(f'article a.reference[href^="{href}"]:visible').first
        preview = visit.page.locator("#link-preview")
        for activate in (link.hover, link.focus):
            activate()
            expect(preview).to_be_visible()
            expect(preview).to_be_in_viewport(ratio=0.99)
            expect(preview).to_contain_text(expected_text)
            assert (preview.locator("mjx-container").count() > 0) == has_math
            visit.page.keyboard.press("Escape")
            expect(preview).to_be_hidden()
            visit.page.mouse.move(0, 0)
        assert visit.external_requests == visit.failed_requests == []


def test_main_theorem_fits_phone_width(open_page):
    with open_page("chapters/decomposition.html", width=390) as visit:
        equation = visit.page.locator("#equation-eq-decomposition mjx-container")
        expect(equation.locator("mjx-math")).to_have_attribute("style", re.compile("font-size"))
        assert equation.evaluate("equation => equation.scrollWidth <= equation.clientWidth")
