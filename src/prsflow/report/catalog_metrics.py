"""The results in the layout of the PGS Catalog's performance metrics."""

import pandas as pd

from prsflow.config.study import Study
from prsflow.domain.results import ResultTables
from prsflow.report.formatting import UNLIMITED, Estimate, capitalize_first, format_count, format_list
from prsflow.report.results import StudyResults, TraitResults
from prsflow.report.verdict import has_detected_overlap, has_unknown_overlap

# The column names are those of the PGS Catalog's pgs_all_metadata_performance_metrics.csv.
METRIC_COLUMNS = {
    "Hazard Ratio (HR)": "hazard_ratio_per_sd",
    "Odds Ratio (OR)": "odds_ratio_per_sd",
    "Beta": "beta_per_sd",
    "Area Under the Receiver-Operating Characteristic Curve (AUROC)": "auc",
    "Concordance Statistic (C-index)": "c_index",
}
COLUMNS = [
    "Evaluated Score",
    "PGS Sample Set (PSS)",
    "Reported Trait",
    "Number of Individuals",
    "Number of Cases",
    "Covariates Included in the Model",
    *METRIC_COLUMNS,
    "R2",
    "Other Metric(s)",
    "PGS Performance: Other Relevant Information",
]
OTHER_METRICS = [
    ("r2", "incremental"),
    ("liability_r2", "incremental"),
    ("nagelkerke_r2", "incremental"),
    ("auc", "incremental"),
    ("c_index", "incremental"),
]


def build_catalog_metrics(tables: ResultTables, study: Study) -> pd.DataFrame:
    """Return one row per trait, score and group. AUROC, C-index and R2 are those of the full model."""
    rows = [
        _build_row(trait, score, group)
        for trait in StudyResults.from_exact_tables(tables, study).traits
        for score in trait.scores
        for group in ["all", *trait.groups]
        if trait.get_effect(score, group)
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def _build_row(trait: TraitResults, score: str, group: str) -> list[str]:
    r2_metric = trait.family.select(quantitative="r2", binary="nagelkerke_r2", survival="nagelkerke_r2")
    main_estimates = [
        trait.get_estimate(metric, "full", score, group) for metric in [*METRIC_COLUMNS.values(), r2_metric]
    ]
    other_estimates = [trait.get_estimate(metric, model, score, group) for metric, model in OTHER_METRICS]
    return [
        score,
        group,
        trait.name,
        *(format_count(count).replace(",", "") for count in trait.get_size(group)),
        trait.describe_covariates(max_items=UNLIMITED),
        *map(_format_estimate, main_estimates),
        "; ".join(
            f"{_format_label(estimate)} = {_format_estimate(estimate)}"
            for estimate in other_estimates
            if estimate
        ),
        _format_remarks(trait, score, main_estimates + other_estimates),
    ]


def _format_estimate(estimate: Estimate) -> str:
    if estimate.limit_texts:
        return f"{estimate.value_text} [{' - '.join(estimate.limit_texts)}]"
    return estimate.value_text if estimate else ""


def _format_label(estimate: Estimate) -> str:
    return capitalize_first(estimate.label).replace("²", "2")


def _format_remarks(trait: TraitResults, score: str, estimates: list[Estimate]) -> str:
    remarks = ["Effects are per SD of the score."]
    if design := trait.describe_design():
        remarks.append(f"The analysis is {format_list(design)}.")
    if trait.get_estimate("nagelkerke_r2", "full", score):
        remarks.append("The R2 column is Nagelkerke's.")
    if trait.settings.prevalence and not trait.is_matched:
        remarks.append(f"Liability R2 assumes a prevalence of {trait.settings.prevalence:g}.")
    if corrected_labels := [_format_label(estimate) for estimate in estimates if estimate.is_corrected]:
        remarks.append(f"Corrected for optimism: {', '.join(corrected_labels)}.")
    if has_detected_overlap(trait, score):
        remarks.append("Inflated: sample overlap with a GWAS behind the score was detected.")
    if has_unknown_overlap(trait, score):
        remarks.append(f"Overlap with the {trait.plural_noun} behind the score is unknown.")
    return " ".join(remarks)
