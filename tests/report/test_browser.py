"""The demo's report, rendered in Chromium."""

import shutil

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

pytestmark = pytest.mark.browser

HEADLINES = {
    "height": ("r2_corrected", "incremental"),
    "t2d": ("liability_r2_corrected", "incremental"),
    "cad": ("hazard_ratio_per_sd", "full"),
}
# The fraction of an image's pixels that are coloured: axes and text alone have none.
COLORED_FRACTION_SCRIPT = """image => {
    const context = new OffscreenCanvas(460, 320).getContext("2d");
    context.drawImage(image, 0, 0, 460, 320);
    const pixels = context.getImageData(0, 0, 460, 320).data;
    let coloured = 0;
    for (let i = 0; i < pixels.length; i += 4) coloured += Math.abs(pixels[i] - pixels[i + 2]) > 60;
    return coloured / (460 * 320);
}"""


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium")
    assert executable, "These tests need chromium on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def page(browser, demo):
    """The report. A test that uses it also fails on any console message or request."""
    url, events = (demo / "report.html").resolve().as_uri(), []
    page = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True)
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(str(error)))
    page.on("request", lambda request: events.append(request.url))
    page.goto(url)
    yield page
    page.close()
    assert [event for event in events if not event.startswith("data:")] == [url]


def test_every_figure_is_rendered_with_a_caption(page, demo):
    figures = page.locator("figure").all()
    assert len(figures) == len(list((demo / "figures").glob("*.svg"))) > 30
    for figure in figures:
        assert figure.locator("img").evaluate(COLORED_FRACTION_SCRIPT) > 2e-4, figure.get_attribute(
            "data-figure"
        )
        assert figure.locator("figcaption").inner_text().strip()


def test_links_scroll_to_their_targets_in_collapsed_sections(page):
    page.evaluate("document.querySelectorAll('details').forEach(element => element.open = false)")
    links = page.locator("a").all()
    assert len(links) > len(HEADLINES)
    for link in links:
        link.click()
        target = page.locator(link.get_attribute("href"))
        assert target.is_visible()
        assert -1 < target.bounding_box()["y"] < 900


@pytest.mark.parametrize("width", [390, 768, 1280])
def test_page_has_no_horizontal_overflow(page, width):
    page.set_viewport_size({"width": width, "height": 900})
    page.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_print_layout_expands_sections_and_fits_a4(page):
    page.evaluate("document.querySelectorAll('details').forEach(element => element.open = false)")
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 672, "height": 900})  # A4 minus its margins.
    assert page.evaluate("[...document.images].every(image => image.checkVisibility())")
    assert page.evaluate("document.documentElement.scrollWidth") <= 672


def test_headline_numbers_match_the_metrics_table(page, demo):
    metrics = pd.read_csv(demo / "tables/metrics.tsv", sep="\t")
    assert page.locator(".card").count() == len(HEADLINES)
    for trait, (metric, model) in HEADLINES.items():
        matches = metrics[["trait", "group", "metric", "model"]] == [trait, "all", metric, model]
        row = metrics[matches.all(axis=1)].iloc[0]
        card = page.locator(f".card[data-trait='{trait}']")
        low, high = card.locator(".interval").inner_text().removeprefix("95% CI ").split(" to ")
        displayed_values = {"estimate": card.locator(".figure").inner_text(), "ci_low": low, "ci_high": high}
        for column, text in displayed_values.items():
            assert text == f"{row[column]:.{len(text.split('.')[1])}f}"
        assert f"'{row['score']}'" in card.inner_text()
        assert f"{int(row['n']):,} people" in card.inner_text()
