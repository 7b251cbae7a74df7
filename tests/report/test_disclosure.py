import math
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import prsflow
from prsflow.config.study import Study
from prsflow.core.diagnostics import SampleCount, create_info
from prsflow.domain.result_schemas import SCHEMAS
from prsflow.domain.results import ResultTables, concat_tables, record_exclusion
from prsflow.report.disclosure import find_hidden_rows, suppress_small_cells
from prsflow.report.figure_index import get_figure_stems, list_withheld_figures
from prsflow.report.methods_text import render_methods_text
from prsflow.report.page import render_summary_html
from prsflow.report.results import StudyResults
from prsflow.steps.write_tables import write_result_tables


def create_top_row(n, case_count, **changes):
    proportions = {"ratio": 2.0, "sensitivity": 0.1, "specificity": 0.9, "ppv": case_count / n, "npv": 0.8}
    return {"n": n, "n_cases": case_count, "horizon": math.nan} | proportions | changes


def create_study(trait_type="binary", **settings):
    traits = {"y": {"type": trait_type}}
    return Study(samples="frame", traits=traits, scores={"prs": {"column": "prs"}}, groups=["g"], **settings)


def create_metrics(sizes_by_group):
    rows = [
        (group, metric, "full", 0.1, *size)
        for group, size in sizes_by_group.items()
        for metric in ("r2", "brier")
    ]
    return pd.DataFrame(rows, columns=["group", "metric", "model", "estimate", "n", "n_cases"])


def suppress_frames(**frames):
    return suppress_small_cells(ResultTables(**frames).with_labels(trait="y", score="prs"), create_study())


def to_list(values):
    """Return nested lists in which a hidden value is None."""
    return values.astype(object).where(values.notna(), None).to_numpy().tolist()


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        pytest.param([create_top_row(100, 9), create_top_row(200, 10)], [True, False], id="few cases"),
        pytest.param([create_top_row(100, 91)], [True], id="few controls"),
        pytest.param([create_top_row(400, 195)], [True], id="few cases in the rest"),
        pytest.param(
            [create_top_row(50, 20), create_top_row(100, 23), create_top_row(200, 30)],
            [False, True, False],
            id="few between",
        ),
        pytest.param([create_top_row(100, 30), create_top_row(100, 30)], [False, False], id="tied cut-offs"),
        pytest.param([create_top_row(100, 30, horizon=5, ppv=0.04)], [True], id="few by the horizon"),
        pytest.param([create_top_row(100, 30, ppv=0.04)], [False], id="weighted to a prevalence"),
        pytest.param(
            [create_top_row(math.nan, math.nan), create_top_row(100, 30)], [True, False], id="already blank"
        ),
    ],
)
def test_row_that_reveals_a_small_count_is_blanked(rows, expected):
    tables = suppress_frames(metrics=create_metrics({"all": (2000, 200)}), top_percent=pd.DataFrame(rows))
    for name in ("n_cases", "ratio", "sensitivity", "specificity", "ppv", "npv"):
        assert tables["top_percent"][name].isna().tolist() == expected


def test_top_row_is_compared_with_the_cut_offs_of_the_quantile_figure():
    tables = suppress_frames(
        metrics=create_metrics({"all": (2000, 200)}),
        pooled_quantiles=pd.DataFrame({"quantile": [1, 2], "n": [1800, 200], "n_cases": [167, 33]}),
        top_percent=pd.DataFrame([create_top_row(100, 30), create_top_row(200, 33)]),
    )
    assert to_list(tables["top_percent"]["n_cases"]) == [None, 33]


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        pytest.param([(297, 80), (3, 1)], [[None, None], [None, None]], id="small level"),
        pytest.param([(297, 80)], [[None, None]], id="few samples without a level"),
        pytest.param([(200, 78), (100, 3)], [[200, None], [100, None]], id="few cases"),
        pytest.param([(260, 44), (40, 37)], [[260, None], [40, None]], id="few controls"),
        pytest.param([(200, 69), (50, 6), (50, 6)], [[200, 69], [50, None], [50, None]], id="two small"),
        pytest.param([(200, 58), (50, 20), (50, 3)], [[200, 58], [50, None], [50, None]], id="next smallest"),
        pytest.param([(200, 51), (100, 30)], [[200, 51], [100, 30]], id="none small"),
    ],
)
def test_total_does_not_reveal_a_small_level(levels, expected):
    sizes = {"all": (300, 81)} | {f"g={index}": size for index, size in enumerate(levels)}
    tests = pd.DataFrame({"column": "g", "level": list("012")[: len(levels)], "n": [n for n, _ in levels]})
    tables = suppress_frames(metrics=create_metrics(sizes), group_tests=tests)
    brier = tables["metrics"].query("metric == 'brier'")
    assert to_list(brier[["n", "n_cases"]]) == [[300, 81], *expected]
    assert brier["estimate"].isna().equals(brier["n_cases"].isna())
    assert to_list(tables["group_tests"]["n"]) == [n for n, _ in expected]


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=1, max_size=6), st.integers(0, 15)
)
def test_neither_a_published_count_nor_the_hidden_sum_is_small(rows, min_cell_count):
    counts = np.array(rows, float)
    mask = find_hidden_rows(counts, min_cell_count)
    derivable = [*counts[~mask].ravel(), *([] if mask.all() else counts[mask].sum(axis=0))]
    assert not any(0 < count < min_cell_count for count in derivable)
    assert mask.any() == any(0 < count < min_cell_count for count in counts.ravel())


@pytest.mark.parametrize(
    ("excluded_counts", "expected"),
    [
        ((3, 50, 20), [[0, None], [None, 997], [50, 947], [20, None]]),
        ((50, 3, 20), [[0, None], [50, None], [None, 947], [20, None]]),
        ((50, 20, 3), [[0, None], [50, None], [20, None], [None, None]]),
        ((50, 20, 10), [[0, 1000], [50, 950], [20, 930], [10, 920]]),
    ],
)
def test_running_totals_and_notes_do_not_reveal_a_small_exclusion(excluded_counts, expected):
    counts = [0, *excluded_counts]
    steps = [
        record_exclusion("people", "step", count, remaining_count, trait=trait)
        for count, remaining_count, trait in zip(
            counts, 1000 - np.cumsum(counts), ["", "", "", "y"], strict=True
        )
    ]
    note = create_info("total", "{count} samples", count=SampleCount(1000))
    parts = [*steps, record_exclusion("variants", "step", 2, 5), note]
    tables = suppress_small_cells(concat_tables(parts), create_study())
    assert to_list(tables["flow"][["lost", "left"]]) == [*expected, [2, 5]]
    assert tables.diagnostics[0].render(10) == ("≥10 samples" if 3 in counts else "1000 samples")


def test_gwas_total_does_not_reveal_the_tuning_cases():
    sets = {"set": ["discovery", "tuning", "target"], "n": [700, 100, 200], "n_cases": [50, 7, 14]}
    frame = pd.DataFrame(sets | {"trait": "y", "families": [600, 98, 200]})
    table = suppress_small_cells(ResultTables(sets=frame), create_study())["sets"]
    assert to_list(table[["n", "n_cases", "families"]]) == [
        [700, None, 600],
        [100, None, None],
        [200, 14, 200],
    ]


def write_tables(frame, output_directory, **settings):
    """Evaluate `frame`, write its tables, and return them with the study."""
    evaluation = prsflow.evaluate(
        frame, "y", "binary", "prs", groups=["g"], replicates=20, threads=1, **settings
    )
    tables = ResultTables(**{name: table for name, table in evaluation.tables.items() if name in SCHEMAS})
    study = create_study(output=str(output_directory), **settings)
    write_result_tables(study, tables)
    return tables, study


def read_small_groups():
    return pd.read_csv(Path(__file__).with_name("small_groups.tsv"), sep="\t").rename(
        columns={"ethnicity": "g"}
    )


@pytest.mark.parametrize("min_cell_count", [10, 25])
def test_small_counts_are_written_only_inside_individuals(tmp_path, min_cell_count):
    write_tables(read_small_groups(), tmp_path, min_cell_count=min_cell_count)
    exact = pd.read_csv(tmp_path / "individuals/tables/metrics.tsv", sep="\t")
    assert [12, 2] in exact[["n", "n_cases"]].to_numpy().tolist()
    for path in (tmp_path / "tables").iterdir():
        table = pd.read_csv(path, sep="\t").reindex(columns=["n", "n_cases", "Number of Cases"])
        counts = np.append(table.to_numpy(float), table["n"] - table["n_cases"])
        assert not ((counts > 0) & (counts < min_cell_count)).any(), path.name
    groups = pd.read_csv(tmp_path / "tables/metrics.tsv", sep="\t").drop_duplicates("group")["n_cases"]
    assert not groups.iloc[0] - groups.iloc[1:].sum() < min_cell_count  # NaN if the total is hidden.


@pytest.mark.parametrize("min_cell_count", [0, 1])
def test_min_cell_count_of_at_most_one_hides_nothing(tmp_path, min_cell_count):
    write_tables(read_small_groups(), tmp_path, min_cell_count=min_cell_count)
    exact_paths = list((tmp_path / "individuals/tables").iterdir())
    assert len(exact_paths) > 4
    for path in exact_paths:
        assert path.read_bytes() == (tmp_path / "tables" / path.name).read_bytes()


def test_text_outputs_follow_min_cell_count():
    tables = evaluate_trait(55, "binary").tables
    for min_cell_count, is_published in [(55, True), (56, False)]:
        study = create_study(min_cell_count=min_cell_count)
        assert ("55 cases" in render_summary_html(tables, study)) == is_published
        assert ("55 cases" in render_methods_text(tables, study, {})) == is_published


@pytest.mark.parametrize("case_count", [55, 150])
def test_exported_quantiles_and_curves_publish_only_the_cells_of_the_figures(case_count):
    trait = evaluate_trait(case_count, "binary")
    tables = suppress_small_cells(trait.tables, trait.study)
    quantiles = tables["quantiles"].query("~adjusted")
    unmerged = trait.get_plot_data("quantiles", adjusted=False).query("lowest == highest")
    assert quantiles.dropna(subset="n_cases")["quantile"].tolist() == unmerged["lowest"].tolist() != []
    assert quantiles["estimate"].isna().all()  # The reference group is hidden.
    bins = tables["calibration"].dropna(subset="observed")
    assert 0 < len(bins) < len(tables["calibration"])
    assert (bins["n"] * bins["observed"]).round().min() >= 10
    assert tables["decision"]["net_benefit"].equals(tables["pooled_decision"]["net_benefit"])


def evaluate_trait(case_count, trait_type, cuts=None, **options):
    random = np.random.default_rng(1)
    score = random.normal(size=600)
    is_case = np.argsort(np.argsort(-score - 2 * random.normal(size=600))) < case_count
    years = np.where(is_case, random.uniform(0, 10, 600), 11)
    score = score if cuts is None else np.digitize(score, np.quantile(score, cuts))
    frame = pd.DataFrame({"prs": score, "y": is_case, "years": years})
    evaluation = prsflow.evaluate(frame, "y", trait_type, "prs", replicates=20, threads=1, **options)
    tables = ResultTables(**{name: table for name, table in evaluation.tables.items() if name in SCHEMAS})
    study = Study(
        samples="frame", traits={"y": {"type": trait_type, **options}}, scores={"prs": {"column": "prs"}}
    )
    return StudyResults(tables, study).traits[0]


def assert_no_small_step(running_counts):
    steps = np.abs(np.diff(np.round(running_counts)))
    assert steps.any() and (steps[steps > 0] >= 10).all()


def test_binary_figures_reveal_no_small_count():
    trait = evaluate_trait(55, "binary")
    assert trait.get_table("quantiles")["n_cases"].min() < 10
    groups = trait.get_plot_data("quantiles", adjusted=False)
    assert groups["n_cases"].min() >= 10 and groups["n_cases"].sum() == 55
    assert list(groups["n"]) == list(60 * (groups["highest"] - groups["lowest"] + 1))
    odds = (groups["n_cases"] / (groups["n"] - groups["n_cases"])).to_numpy()
    assert groups["estimate"].to_numpy() == pytest.approx(odds / odds[0])
    bins = trait.get_plot_data("calibration")
    assert_no_small_step([0, *np.cumsum(bins["n"] * bins["observed"])])
    assert_no_small_step(55 * trait.get_plot_data("roc", model="score")["true_positive_rate"])
    assert trait.get_plot_data("roc", model="score")["false_positive_rate"].iloc[[0, -1]].tolist() == [0, 1]
    points = trait.get_plot_data("decision", strategy="full")["net_benefit"].dropna()
    assert 0 < points[points != 0].size <= 5


def test_survival_curves_reveal_no_small_count():
    curves = (
        evaluate_trait(55, "survival", time="years").get_plot_data("survival_curves").groupby("score_group")
    )
    group_sizes = {"middle 60%": 360, "highest 20%": 120}
    assert curves.groups.keys() == group_sizes.keys()
    for name, curve in curves:
        assert_no_small_step([0, *(group_sizes[name] * curve["risk"])])


def test_quantile_figure_requires_cases_for_two_groups():
    assert "quantiles" not in get_figure_stems(evaluate_trait(15, "binary"))


@pytest.mark.parametrize(
    ("case_count", "trait_type", "withheld"),
    [
        (15, "binary", {"quantiles", "calibration", "roc"}),
        (300, "binary", set()),
        (25, "survival", {"survival_curves"}),
        (600, "survival", set()),
    ],
)
def test_figure_distorted_by_pooling_is_withheld(case_count, trait_type, withheld):
    trait = evaluate_trait(case_count, trait_type, time="years" if trait_type == "survival" else None)
    assert set(list_withheld_figures(trait)) - {"decision"} == withheld
    assert not withheld & get_figure_stems(trait).keys()


def test_histogram_shows_all_samples_unless_both_statuses_have_rows():
    assert evaluate_trait(595, "survival", time="years").plotted_statuses == ["all"]


@pytest.mark.parametrize(
    ("cuts", "names", "fraction"),
    [
        ([0.7, 0.95], ["lowest 70%", "middle 25%", "highest 5%"], 0.05),
        ([0.6], ["lowest 60%", "highest 40%"], np.nan),
    ],
)
def test_groups_of_a_tied_score_report_their_actual_fractions(cuts, names, fraction):
    trait = evaluate_trait(200, "survival", cuts, time="years")
    assert list(trait.get_table("survival_curves")["score_group"].unique()) == names
    assert trait.get_rows("top_percent", top_percent=20)[0].share == pytest.approx(fraction, nan_ok=True)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        pytest.param(
            [50, 20, 3, 15, 60, 30, 12, 25, 70], [50, None, None, 15, 60, 30, 12, 25, 70], id="one cell"
        ),
        pytest.param([50, 3, 15, 70], [None] * 4, id="the only upward cell"),
    ],
)
def test_nri_and_totals_do_not_reveal_a_reclassified_count(counts, expected):
    categories = list("abc")[: math.isqrt(len(counts))]
    frame = pd.DataFrame(product(categories, categories), columns=["baseline_category", "updated_category"])
    table = suppress_frames(reclassification=frame.assign(status="cases", n=counts, proportion=0.1))[
        "reclassification"
    ]
    assert to_list(table["n"]) == expected
    assert table["proportion"].isna().equals(table["n"].isna())


def test_calibration_within_groups_does_not_reveal_an_omitted_small_level():
    bins = {
        "group": ["g=a", "g=a", "g=b"],
        "n": [100, 100, 97],
        "n_cases": [20, 40, 20],
        "observed": [0.2, 0.4, 0.2],
    }
    tables = suppress_frames(metrics=create_metrics({"all": (300, 81)}), group_calibration=pd.DataFrame(bins))
    assert to_list(tables["group_calibration"][["n", "observed"]]) == [[100, 0.2], [100, 0.4], [None, None]]
