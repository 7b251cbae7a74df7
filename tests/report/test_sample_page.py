import html
import re

import numpy as np
import pandas as pd
import pytest

from prsflow.core.errors import InputError
from prsflow.report.sample_page import ScoreSummary, write_sample_pages
from prsflow.stats.outcome_families import SURVIVAL

METRICS = pd.DataFrame(
    [("all", "hazard_ratio_per_sd", "full", 1.6, 1.4, 1.8, 2000)],
    columns=["group", "metric", "model", "estimate", "ci_low", "ci_high", "n"],
)
SUMMARY = ScoreSummary(
    "cad", "prs", SURVIVAL, average=0.1, horizon=10, metrics=METRICS, limits=["Overlap unknown."]
)
PREDICTIONS = pd.DataFrame(
    [
        ("007", 84.1344746, 0.21, 0.18, 0.25, 0.99, None, "given"),
        ("../<b>", np.nan, np.nan, np.nan, np.nan, 0.4, "coverage is below 0.75", "given"),
    ],
    columns=[
        "IID",
        "percentile",
        "prediction",
        "prediction_low",
        "prediction_high",
        "coverage",
        "reason",
        "covariates",
    ],
).assign(trait="cad", score="prs")


def read_text(path):
    page = re.sub(r"<style>.*</style>|<[^>]*>", "", path.read_text("utf-8"), flags=re.DOTALL)
    return " ".join(html.unescape(page).split())


def test_page_shows_percentile_risk_accuracy_and_limits(tmp_path):
    write_sample_pages(tmp_path, PREDICTIONS, [SUMMARY])
    text = read_text(tmp_path / "007.html")
    for phrase in (
        "For research use only",
        "higher than that of 84% of the reference",
        "Estimated risk by time 10: 21.0%, against an average of 10.0%",
        "18.0% to 25.0%",
        "uses this sample's covariates",
        "in 2,000 samples, with 95% intervals: hazard ratio per SD 1.60 (1.40 to 1.80)",
        "Overlap unknown.",
    ):
        assert phrase in text
    assert f'<line x1="{200 + 200 / 3.5:.1f}"' in (tmp_path / "007.html").read_text("utf-8")  # At z = 1.


def test_sample_without_a_result_gets_the_reason_and_its_id_stays_text(tmp_path):
    write_sample_pages(tmp_path / "pages", PREDICTIONS[1:], [SUMMARY])
    (path,) = tmp_path.rglob("*.html")
    assert path.parent == tmp_path / "pages"
    text = read_text(path)
    assert "Polygenic scores of ../<b>" in text
    assert "No result for prs: coverage is below 0.75." in text
    assert not re.search("nan|Estimated risk|higher than", text)


def test_existing_files_are_replaced_only_on_request(tmp_path):
    (tmp_path / "007.html").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        write_sample_pages(tmp_path, PREDICTIONS, [SUMMARY])
    assert (tmp_path / "007.html").read_text() == "mine"
    write_sample_pages(tmp_path, PREDICTIONS, [SUMMARY], overwrite=True)
    assert "21.0%" in read_text(tmp_path / "007.html")
