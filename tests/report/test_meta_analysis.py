import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from prsflow.cli.meta import run_meta_analysis
from prsflow.core.errors import InputError
from prsflow.io.output_directory import register_results
from prsflow.io.tables.writing import write_table
from prsflow.report.meta_analysis import KEYS, pool_metrics, read_cohorts

STORED = Path(__file__).with_name("stored")


def write_studies(directory, cohorts):
    paths = []
    for name, table in cohorts.groupby("cohort"):
        paths.append(directory / name)
        write_table(table.drop(columns="cohort"), paths[-1] / "tables/metrics.tsv")
        register_results(paths[-1], [paths[-1] / "tables/metrics.tsv"])
    return paths


@pytest.fixture
def cohorts():
    return pd.read_csv(STORED / "meta_cohorts.tsv", sep="\t")


@pytest.mark.parametrize("has_standard_errors", [True, False])
def test_pooled_metrics_equal_metafor(tmp_path, cohorts, has_standard_errors):
    if has_standard_errors:  # Wrong limits show that the standard errors take precedence.
        cohorts.loc[cohorts["metric"] != "liability_r2", "ci_high"] *= 1.1
    else:
        cohorts = cohorts.drop(columns="standard_error")
    pooled = pool_metrics(read_cohorts(write_studies(tmp_path, cohorts))).set_index(KEYS)
    expected = pd.read_csv(STORED / "meta_expected.tsv", sep="\t").set_index(KEYS)
    assert (expected["tau2"] == 0).any() and (expected["tau2"] > 0).any()
    pd.testing.assert_frame_equal(pooled, expected, check_dtype=False, rtol=1e-6, atol=0)


def test_r2_of_opposite_effects_cancels():
    rows = [
        (cohort, "y", "prs", *values, np.nan)
        for cohort, beta in [("a", 0.2), ("b", -0.2)]
        for values in [
            ("beta_per_sd", "full", beta, beta - 0.1, beta + 0.1),
            ("r2", "incremental", 0.04, 0.01, 0.09),
        ]
    ]
    metrics = pd.DataFrame(rows, columns=["cohort", *KEYS, "estimate", "ci_low", "ci_high", "standard_error"])
    r2 = pool_metrics(metrics).set_index("metric").loc["r2"]
    assert (r2["estimate"], r2["ci_low"]) == (pytest.approx(0), 0)
    assert r2["p_heterogeneity"] < 1e-6


def test_study_of_release_0_1_is_read(tmp_path):
    with tarfile.open(STORED.parents[1] / "workflow/stored/format_1.tar.xz") as archive:
        archive.extract("out/tables/metrics.tsv", tmp_path, filter="data")
    table = pd.read_csv(tmp_path / "out/tables/metrics.tsv", sep="\t")
    assert "standard_error" not in table
    table[["estimate", "ci_low", "ci_high"]] *= 0.99
    other_paths = write_studies(tmp_path, table.assign(cohort="other"))
    pooled = pool_metrics(read_cohorts([tmp_path / "out", *other_paths])).query(
        "metric.str.endswith('per_sd')"
    )
    expected = pooled[KEYS].merge(table.query("group == 'all'"))["estimate"]
    assert len(pooled) and pooled["estimate"].to_numpy() == pytest.approx(expected, rel=0.011)


def test_command_writes_table_report_and_forest_plots_and_can_be_rerun(tmp_path, cohorts, capsys):
    cohorts = cohorts.query("trait != 't2d'").replace({"trait": {"cad": "=<b>a/b"}})
    paths, output = write_studies(tmp_path, cohorts), tmp_path / "meta"
    run_meta_analysis(paths, output)
    assert len(list((output / "figures").glob("*.png"))) == 2
    page = (output / "report.html").read_text("utf-8")
    assert page.count("<figure") == 2
    assert "<h2>=&lt;b&gt;a/b: prs</h2>" in page
    assert page.count("The effect differs between cohorts") == 1
    run_meta_analysis(paths[1:], output)
    assert pd.read_csv(output / "tables/meta_analysis.tsv", sep="\t")["trait"].tolist() == ["height"]
    assert len(list((output / "figures").iterdir())) == 2
    assert "not pooled" in capsys.readouterr().err


def test_invalid_studies_and_outputs_are_rejected(tmp_path, cohorts):
    first, second, third, *_ = write_studies(tmp_path, cohorts)
    copy = shutil.copytree(first, tmp_path / "copy")
    (renamed,) = write_studies(
        tmp_path, cohorts.query("cohort == 'b'").assign(cohort="renamed", score="other")
    )
    retyped = (
        cohorts.query("cohort == 'b'").replace("beta_per_sd", "odds_ratio_per_sd").assign(cohort="retyped")
    )
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/report.html").write_text("mine")
    output = tmp_path / "meta"
    for directories, output_directory, message in [
        ([first], output, "at least two"),
        ([first, first], output, "same study"),
        ([first, second, copy], output, "same study"),
        ([first, tmp_path / "notes"], output, "does not exist"),
        ([first, renamed], output, "same names"),
        ([first, *write_studies(tmp_path, retyped)], output, "different types"),
        ([first, second], first / "meta", "within the study"),
        ([first, second], third, "holds a study"),
        ([first, second], tmp_path / "notes", "did not write"),
    ]:
        with pytest.raises(InputError, match=message):
            run_meta_analysis(directories, output_directory)
    assert not output.exists()
    assert (tmp_path / "notes/report.html").read_text() == "mine"
