import base64
import html
import re
import warnings
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from PIL import Image

from prsflow.core.diagnostics import SampleCount, create_info, create_warning
from prsflow.domain.results import ResultTables, concat_tables
from prsflow.report.page import write_report
from prsflow.report.plots.rendering import PLOTS, draw_figures
from tests.report.synthetic import (
    TRAITS,
    create_study,
    create_tables,
    drop_tables,
    replace_metric,
    replace_tables,
)

SPECIAL_NAMES = ["_$a$ <b>", "{x} $(x) =1+1 a/b", "身長\x07 & `c`", "long" * 40]
FIGURE_TABLES = {"comparisons", *PLOTS, *(f"pooled_{name}" for name in PLOTS)}


def render_report(output_directory, tables, study, process_count=1):
    draw_figures(tables, study, output_directory / "figures", process_count)
    write_report(
        output_directory / "report.html", tables, study, output_directory / "figures", {"prsflow": "1.0"}
    )
    return (output_directory / "report.html").read_text(encoding="utf-8")


def extract_text(page):
    return " ".join(re.sub(r"<style>.*</style>|<[^>]*>", " ", page, flags=re.DOTALL).split())


def create_minimal_study(trait):
    """Return a study of one score, and its tables except those that are slow to draw."""
    study = create_study({"y": trait}, {"prs": {"column": "prs"}}, genotypes=[])
    return study, drop_tables(create_tables(study), FIGURE_TABLES)


@pytest.fixture(scope="module")
def full_report(tmp_path_factory):
    """A report with every figure, whose names contain markup and other special characters."""
    traits = {"<i>a/b $x$": TRAITS["t2d"], "cad": TRAITS["cad"]}
    study = create_study(traits, {name: {"method": "bayes"} for name in SPECIAL_NAMES}, covariates=["<u>"])
    output_directory = tmp_path_factory.mktemp("full")
    with warnings.catch_warnings(action="error"):
        return output_directory, render_report(output_directory, create_tables(study), study)


def test_every_figure_has_png_svg_and_caption(full_report):
    output_directory, page = full_report
    captions = re.findall(r'<figure data-figure="(\w+)">.*?<figcaption>(.*?)</figcaption>', page, re.DOTALL)
    assert {name for name, _ in captions} == {
        name for name in PLOTS if not name.startswith(("baseline", "frozen"))
    }
    assert all(len(caption.split()) > 10 for _, caption in captions)
    png_paths = list((output_directory / "figures").glob("*.png"))
    assert len(png_paths) == len(captions) == len(list((output_directory / "figures").glob("*.svg")))
    for png_path in png_paths:
        pixels = np.asarray(Image.open(png_path), int)
        assert (np.ptp(pixels, axis=2) > 80).any(), f"{png_path.name} has no data in colour"


def test_user_text_is_escaped_in_the_page_and_figures(full_report):
    _, page = full_report
    assert "&lt;i&gt;a/b $x$" in page
    assert "<i>" not in page
    assert "<u>" not in page
    assert "$a$ <b>" not in page
    images = [base64.b64decode(data) for data in re.findall(r'svg\+xml;base64,([^"]+)', page)]
    labels = {text for image in images for text in ElementTree.fromstring(image).itertext()}
    assert {*SPECIAL_NAMES[:2], "身長  & `c`"} <= labels


def test_page_is_self_contained(full_report):
    _, page = full_report
    anchors = {f"#{name}" for name in re.findall(r' id="([^"]+)"', page)}
    for target in re.findall(r'(?:href|src)="([^"]*)"', page):
        assert target in anchors or target.startswith("data:")
    assert "<script" not in page
    assert "/home/" not in page
    assert "Read phenotypes.tsv with" in page


def test_small_group_is_tagged_and_its_size_suppressed(full_report):
    assert "ancestry: east Too few hidden hidden –" in extract_text(full_report[1])


def test_output_is_independent_of_process_count_and_matplotlibrc(tmp_path):
    study, tables = create_minimal_study(TRAITS["height"])
    tables = replace_tables(tables, qq=create_tables(study)["qq"])
    render_report(tmp_path / "a", tables, study)
    with matplotlib.rc_context({"axes.facecolor": "black"}):
        render_report(tmp_path / "b", tables, study, process_count=2)
    files = [path.relative_to(tmp_path / "a") for path in (tmp_path / "a").rglob("*.*")]
    assert len(files) == 5
    for file in files:
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()


def test_any_table_may_be_absent_or_empty(full_report, tmp_path):
    study = create_study({"cad": TRAITS["cad"]})
    tables = create_tables(study).to_dict()
    random = np.random.default_rng(1)
    for _ in range(4):
        states = zip(tables.items(), random.integers(3, size=len(tables)), strict=True)
        subset = {name: table if state == 1 else table[:0] for (name, table), state in states if state}
        for variant in (subset, subset | {"metrics": tables["metrics"]}):
            write_report(
                tmp_path / "report.html", ResultTables(**variant), study, full_report[0] / "figures", {}
            )
            assert not re.search(
                r"\b(nan|inf)\b", extract_text((tmp_path / "report.html").read_text("utf-8"))
            )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("blank", [np.nan, np.inf])
def test_figures_are_drawn_when_all_estimates_are_undefined(tmp_path, blank):
    study = create_study({"cad": TRAITS["cad"]})
    tables = create_tables(study)
    undefined_values = {"estimate": np.nan, "ci_low": np.nan, "ci_high": blank}
    tables = ResultTables(
        **{
            name: tables[name].assign(**undefined_values)
            for name in ("metrics", "quantiles", "pooled_quantiles")
        }
    )
    assert "could not be estimated" in render_report(tmp_path, tables, study)


def test_study_without_traits_explains_the_missing_evaluation(tmp_path):
    study = create_study(traits={}, scores={"prs": {"weights": "prs.txt"}})
    tables = drop_tables(create_tables(study), {"pc_variance", "pc_density", "kinship_histogram"})
    text = extract_text(render_report(tmp_path, tables, study))
    assert "This study has no traits" in text
    assert "Too rare 80 19,920" in text


def test_warnings_precede_the_table_of_contents(tmp_path):
    study, tables = create_minimal_study({"type": "binary"})
    tables = replace_metric(tables, "odds_ratio_per_sd", estimate=0.6)
    tables = concat_tables(
        [tables, create_warning("few_cases", "Few cases.", trait="y"), create_warning("odd_pcs", "Odd PCs.")]
    )
    verdict = extract_text(render_report(tmp_path, tables, study).split("<nav")[0])
    for warning in ("Wrong direction", "Overlap unknown", "For liability R²", "Few cases.", "Odd PCs."):
        assert warning in verdict
    assert "Predictive" not in verdict


def test_top_group_with_few_cases_has_no_proportions(tmp_path):
    study, tables = create_minimal_study(TRAITS["t2d"])
    top = tables["top_percent"]
    top.loc[top["top_percent"] == 1, ["n_cases", "ppv"]] = 3, 0.15
    top.loc[top["top_percent"] == 5, "ppv"] = 0.512
    text = extract_text(render_report(tmp_path, tables, study))
    assert "1% Too few 20" in text
    assert "15.0%" not in text
    assert "51.2%" in text


@pytest.mark.parametrize("create_diagnostic", [create_info, create_warning])
@pytest.mark.parametrize(
    "template",
    [
        "1 is read as a case: {cases} cases and {controls:,} controls.",
        "Reworded, {controls:,} controls; {cases} cases.",
    ],
)
@pytest.mark.parametrize(("case_count", "expected"), [(3, ("<10", "≥10")), (30, ("30", "1,297"))])
def test_diagnostic_hides_small_counts_in_any_wording(
    tmp_path, create_diagnostic, template, case_count, expected
):
    study = create_study({"y": TRAITS["t2d"]})
    counts = {"cases": SampleCount(case_count), "controls": SampleCount(1297)}
    tables = ResultTables(create_diagnostic("case_coding", template, trait="y", **counts))
    text = html.unescape(extract_text(render_report(tmp_path, tables, study)))
    assert f"{expected[0]} cases" in text
    assert f"{expected[1]} controls" in text
    assert "3 cases" not in text
