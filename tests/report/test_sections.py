"""The sentences and sections that depend on a study's design, from real evaluations."""

import html
import re

import matplotlib
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import prsflow
from prsflow.core.diagnostics import create_info, create_warning
from prsflow.core.errors import InputError
from prsflow.domain.results import ResultTables, concat_tables
from prsflow.report.figure_index import list_figures
from prsflow.report.methods_text import render_methods_text
from prsflow.report.page import render_summary_html, write_report
from prsflow.report.plots.rendering import PLOTS, create_figure
from prsflow.report.verdict import format_headlines
from tests.report.synthetic import TRAITS, create_study, create_tables, replace_tables

SAMPLE_COUNT = 1200
OPTIONAL_HEADINGS = ("existing risk estimate", "effect depend on")


@pytest.fixture(scope="module")
def samples():
    random = np.random.default_rng(1)
    prs, age, noise = random.normal(size=(3, SAMPLE_COUNT))
    return pd.DataFrame(
        {
            "prs": prs,
            "age": age,
            "site": np.where(np.arange(SAMPLE_COUNT) < 4, "rare", random.choice(["a", "b"], SAMPLE_COUNT)),
            "weight": random.uniform(1, 3, SAMPLE_COUNT),
            "qrisk": expit(age),
            "y": random.random(SAMPLE_COUNT) < expit(-1 + age + 0.6 * prs),
            "crp": np.exp(0.4 * prs + 1.5 * noise),
        }
    )


def evaluate(samples, trait="y", trait_type="binary", **options):
    return prsflow.evaluate(samples, trait, trait_type, "prs", replicates=20, threads=1, **options)


def render_text(evaluation, directory):
    """Return the text of the page, with empty files for its figures, which are slow to draw."""
    return render_tables_text(evaluation._results, evaluation._study, directory)


def render_tables_text(tables, study, directory):
    for name in list_figures(tables, study):
        (directory / f"{name}.svg").touch()
    write_report(directory / "report.html", tables, study, directory, {})
    page = (directory / "report.html").read_text("utf-8")
    text = " ".join(html.unescape(re.sub(r"<style>.*</style>|<[^>]*>", " ", page, flags=re.DOTALL)).split())
    assert not re.search(r"\b(nan|inf)\b", text)
    return text


def get_estimate(evaluation, metric, model):
    return evaluation.metrics.query("metric == @metric and model == @model")["estimate"].iloc[0]


def test_plain_study_has_no_optional_section_and_labels_its_calibration_as_refitted(samples, tmp_path):
    evaluation = evaluate(samples, covariates=["age", "site"], quantile_reference="middle")
    text = render_text(evaluation, tmp_path)
    assert not any(heading in text for heading in OPTIONAL_HEADINGS)
    assert "Calibration of a refitted model" in text
    assert "face value" not in text
    assert "Refitted in this sample" in evaluation.plot("calibration").axes[0].get_legend_handles_labels()[1]
    assert evaluation.plot("quantiles").axes[0].get_ylabel() == "Odds ratio against the middle"
    assert "Coefficients of the full model" in text
    # The smaller of the two common levels is hidden too, or the total would reveal the rare one.
    assert "site: rare hidden hidden hidden" in text
    assert len(re.findall(r"site: [ab] hidden hidden hidden", text)) == 1


def test_baseline_risk_and_interactions_have_sections_and_figures(samples, tmp_path):
    options = {"baseline_risk": "qrisk", "risk_thresholds": [0.2], "interactions": ["age", "site"]}
    evaluation = evaluate(samples.query("site != 'rare'"), covariates=["age", "site"], **options)
    text = render_text(evaluation, tmp_path)
    assert all(heading in text for heading in OPTIONAL_HEADINGS)
    assert f"expected cases is {get_estimate(evaluation, 'observed_expected', 'baseline'):.3f}" in text
    assert (
        f"changes AUC by {get_estimate(evaluation, 'auc', 'baseline_incremental'):.3f}" in evaluation.verdict
    )
    assert "Reclassification: cases" in text
    assert "net reclassification improvement at 20%" in text
    for name in [
        *(name for name in PLOTS if name.startswith("baseline")),
        "interaction_age",
        "interaction_site",
    ]:
        assert any(np.isfinite(line.get_xydata()).sum() > 2 for line in evaluation.plot(name).axes[0].lines)


@pytest.mark.parametrize("setting", ["strata", "covariates"])
def test_matched_sets_have_an_odds_ratio_as_the_headline(samples, tmp_path, setting):
    pairs = samples.groupby("y").head(200).assign(pair=lambda frame: frame.groupby("y").cumcount())
    evaluation = evaluate(pairs.assign(pair="m" + pairs["pair"].astype(str)), **{setting: "pair"})
    odds_ratio = get_estimate(evaluation, "odds_ratio_per_sd", "full")
    assert f"multiplies the odds by {odds_ratio:.2f}" in evaluation.verdict
    assert "within matched sets of 'pair'" in evaluation.verdict
    text = render_text(evaluation, tmp_path)
    assert "conditional logistic regression" in text
    assert "R²" not in text
    assert "adjusted for pair" not in text


def test_weights_and_transformation_are_stated_in_the_headline_and_methods(samples, tmp_path):
    evaluation = evaluate(samples, "crp", "quantitative", sample_weights="weight", transform="log")
    for phrase in ("with the sampling weights 'weight'", "on the log scale of the trait"):
        assert phrase in evaluation.verdict
        assert phrase in render_text(evaluation, tmp_path).split("Written from what was run")[1]


def test_skewed_trait_and_siblings_add_their_estimates(samples, tmp_path):
    families = samples.assign(IID=np.arange(SAMPLE_COUNT), FID=1 + np.arange(SAMPLE_COUNT) // 2)
    evaluation = evaluate(families, "crp", "quantitative")
    r2 = evaluation.tables["transformed_metrics"].query("metric == 'r2_corrected' and model == 'incremental'")
    assert f"on the log scale, the incremental R² is {r2['estimate'].iloc[0]:.3f}" in evaluation.verdict
    text = render_text(evaluation, tmp_path)
    effect = get_estimate(evaluation, "beta_per_sd", "within_family")
    assert f"Within families, the effect per SD is {effect:.2f}" in text
    assert "Within and between families" in text


@pytest.fixture
def study():
    return create_study({"y": TRAITS["height"]}, {"<b>": {"method": "bayes"}})


@pytest.mark.parametrize("code", ["no_weights", "constant_score"])
def test_score_without_weights_is_not_a_finding_about_the_trait(study, code, tmp_path):
    tables = concat_tables([create_tables(study), create_warning(code, "Text.", trait="y", score="<b>")])
    verdict = render_tables_text(tables, study, tmp_path).split("Contents")[0]
    assert "says nothing about whether y can be predicted" in verdict
    assert not re.search(r"explains|evidence|Predictive|0\.123", verdict)


def test_headline_says_when_ancestry_is_not_adjusted_for(study):
    tables = create_tables(study)
    assert "Ancestry" not in format_headlines(tables, study)[0]
    tables = concat_tables([tables, create_warning("ancestry_not_adjusted", "Text.")])
    assert "Ancestry is not adjusted for." in format_headlines(tables, study)[0]


def test_report_of_another_species_says_samples(tmp_path):
    study = create_study()
    tables = replace_tables(create_tables(study), genome=pd.DataFrame({"is_human": [False]}))
    text = render_tables_text(tables, study, tmp_path)
    assert "2,000 samples" in text
    assert not re.search(r"people|person|everyone", text, re.IGNORECASE)


@pytest.mark.parametrize("model", ["fixed", "mixed"])
def test_gwas_model_and_expected_accuracy_are_reported(study, model, tmp_path):
    tables = create_tables(study)
    changes = {
        "inflation": tables["inflation"].assign(model=model),
        "bayes_fits": tables["bayes_fits"].assign(expected_r2=0.271),
    }
    tables = replace_tables(tables, **changes)
    assert ("mixed model" in render_methods_text(tables, study, {})) == (model == "mixed")
    text = render_tables_text(tables, study, tmp_path)
    assert ("A mixed model accounted" in text) == (model == "mixed")
    assert "0.400 2.0% 0.271" in text


@pytest.mark.parametrize(
    ("chromosomes", "expected"), [(["1A", "Gm02", "0"], ["1A", "Gm02", "unmapped"]), (["0"], [])]
)
def test_manhattan_plot_labels_named_contigs_and_unmapped_markers(study, chromosomes, expected):
    points = {"chromosome": np.repeat(chromosomes, 2), "position": [1, 900] * len(chromosomes)}
    tables = ResultTables(manhattan=pd.DataFrame(points).assign(trait="y", neg_log10_p=2.0))
    axes = create_figure(tables, study, "manhattan").axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()] == expected


def test_figures_are_created_by_name_without_changing_global_state():
    study = create_study()
    tables, settings = create_tables(study), dict(matplotlib.rcParams)
    assert {"t2d.roc", "height.qq", "pc_variance"} <= set(list_figures(tables, study))
    assert "False positive" in create_figure(tables, study, "roc").axes[0].get_xlabel()
    assert dict(matplotlib.rcParams) == settings
    with pytest.raises(InputError, match=r"ambiguous.*height\.qq, t2d\.qq"):
        create_figure(tables, study, "qq")
    with pytest.raises(InputError, match="not available"):
        create_figure(tables, study, "height.roc")


def test_summary_is_an_escaped_fragment(study):
    fragment = render_summary_html(create_tables(study), study)
    assert "explains 12.3%" in fragment
    assert "<th>&lt;b&gt;" in fragment
    assert not re.search("<(html|style|script)", fragment)


def test_reference_ancestry_is_listed_without_small_counts_and_distance_names_its_origin(study, tmp_path):
    populations = {
        "population": ["EUR", "AFR", "unassigned"],
        "n": [900, 97, 3],
        "reference_n": [503, 661, 0],
    }
    parts = [
        create_tables(study),
        ResultTables(genetic_ancestry=pd.DataFrame(populations)),
        create_info("reference_pca", "Text.", population_count=2),
        create_info("genetic_distance_origin", "Text.", trait="y", origin="gwas", name="giant"),
    ]
    text = render_tables_text(concat_tables(parts), study, tmp_path)
    assert "EUR 900 503 AFR hidden 661 unassigned hidden –" in text
    assert "reference panel of 2 populations" in text
    assert "frequencies of the GWAS of giant imply" in text


def test_detected_overlap_overrides_the_declaration_in_the_headline(tmp_path):
    study = create_study(
        {"y": TRAITS["height"]}, {"giant": {"method": "bayes", "sumstats": "g.tsv", "overlap": "none"}}
    )
    row = {
        "shared_samples": 412.3,
        "ci_low": 300.0,
        "ci_high": 520.0,
        "p_value": 1e-9,
        "sumstats": "/data/g.tsv",
    }
    parts = ResultTables(create_warning("sample_overlap", "Text."), overlap=pd.DataFrame([row]))
    tables = concat_tables([create_tables(study), parts.with_labels(trait="y", score="giant")])
    verdict, body = render_tables_text(tables, study, tmp_path).split("Contents")
    assert "This figure is inflated" in verdict
    assert not re.search("no part in building|Predictive", verdict)
    assert "giant g.tsv 412 300 to 520 1.0e-9" in body
    assert "target set; it was detected" in body


def test_joint_fit_lists_its_correlations_and_enrichments(study, tmp_path):
    fit = {
        "gwas": ["/data/afr.tsv"],
        "heritability": 0.3,
        "genetic_correlation": 0.8,
        "error_correlation": 0.01,
    }
    joint = ResultTables(
        genetic_correlations=pd.DataFrame(fit),
        annotation_enrichments=pd.DataFrame({"annotation": ["coding"], "enrichment": 4.2}),
    )
    tables = concat_tables([create_tables(study), joint.with_labels(trait="y", score="joint")])
    text = render_tables_text(tables, study, tmp_path)
    assert "joint afr.tsv 0.300 0.800 0.010" in text
    assert "joint coding 4.20" in text


def test_risk_and_calibration_are_shown_within_groups(samples, tmp_path):
    evaluation = evaluate(samples.query("site != 'rare'"), groups=["site"])
    risks = evaluation.tables["group_risk"].query("group == 'site=a'").set_index("percentile")["risk"]
    assert re.search(
        f"site: a {risks[5]:.1%} .*? {risks[95]:.1%} .*? site: b", render_text(evaluation, tmp_path)
    )
    assert evaluation.plot("calibration_by_site").axes[0].get_legend_handles_labels()[1] == ["a", "b"]


def test_frozen_predictions_of_any_score_are_shown_beside_the_refitted_ones(tmp_path):
    study = create_study({"y": TRAITS["t2d"]})
    tables = create_tables(study)
    row = {"metric": "observed_expected", "model": "frozen", "estimate": 2.04, "ci_low": 1.8, "ci_high": 2.3}
    frozen = {"metrics": tables["metrics"].query("score == 'ct'").head(1).assign(**row)}
    for prefix in ("", "pooled_"):
        frozen[f"{prefix}frozen_calibration"] = (
            tables["calibration"].query("score == 'ct'").assign(model="frozen")
        )
        frozen[f"{prefix}frozen_decision"] = (
            tables["decision"].query("score == 'ct'").replace("full", "frozen")
        )
    tables = concat_tables([tables, ResultTables(**frozen)])
    text = render_tables_text(tables, study, tmp_path)
    assert "External validation of ct Metric Not refitted Refitted Ideal Observed / expected 2.04" in text
    for name in ("frozen_calibration", "frozen_decision"):
        assert "Not refitted" in create_figure(tables, study, name).axes[0].get_legend_handles_labels()[1]
