"""The verdict: each trait's headline result as prose, with the strength of its evidence."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from prsflow.config.study import Study
from prsflow.domain.results import ResultTables
from prsflow.report.formatting import (
    format_count,
    format_list,
    format_log_p_value,
    format_name,
    format_p_value,
    format_percent,
)
from prsflow.report.results import StudyResults, TraitResults

Evidence = Literal["predictive", "weak", "none", "reversed", "untested", "unknown", "constant"]
ALPHA = 0.05
EVIDENCE_LABELS: dict[Evidence, str] = {
    "predictive": "Predictive",
    "weak": "Weak evidence",
    "none": "No evidence",
    "reversed": "Wrong direction",
    "untested": "Not tested",
    "unknown": "Not estimated",
    "constant": "No score",
}


@dataclass(frozen=True)
class TraitSummary:
    """`answer` states the headline metric and the sample. `warnings` are shown with the diagnostics."""

    evidence: Evidence
    answer: str
    details: list[str]
    warnings: list[str]


def format_headlines(tables: ResultTables, study: Study) -> list[str]:
    """Return one paragraph of plain text per trait."""
    verdicts = {
        trait.name: summarize_trait(trait) for trait in StudyResults.from_exact_tables(tables, study).traits
    }
    return [" ".join([f"{name}:", verdict.answer, *verdict.warnings]) for name, verdict in verdicts.items()]


def summarize_trait(trait: TraitResults) -> TraitSummary:
    evidence = classify_evidence(trait, trait.score)
    if evidence == "constant":
        answer = (
            f"The score {format_name(trait.score)} has no weights or does not vary, so it was not evaluated. "
            f"This says nothing about whether {trait.name} can be predicted."
        )
        return TraitSummary(evidence, answer, [], [])
    answer = " ".join([_format_answer(trait, evidence), *_iter_qualifiers(trait)])
    details = [
        _describe_effect(trait),
        _describe_discrimination(trait),
        _describe_scale(trait),
        _describe_family_effect(trait),
        *_describe_groups(trait),
    ]
    return TraitSummary(evidence, answer, list(filter(None, details)), _list_overlap_warnings(trait))


def classify_evidence(trait: TraitResults, score: str) -> Evidence:
    """A score is predictive if its test and its interval agree. R2 is unsigned, so check the effect."""
    if any(trait.has_diagnostic(code, trait.name, score) for code in ("no_weights", "constant_score")):
        return "constant"
    headline, neg_log10_p = trait.get_headline(score), trait.get_neg_log10_p(score)
    is_significant = neg_log10_p > -math.log10(ALPHA)
    if is_significant and trait.get_effect(score).value < trait.null_effect:
        return "reversed"
    if not headline:
        return "unknown"
    if math.isnan(neg_log10_p):
        return "untested"
    if not is_significant:
        return "none"
    return "predictive" if headline.low > trait.null_headline else "weak"


def has_detected_overlap(trait: TraitResults, score: str) -> bool:
    return trait.has_diagnostic("sample_overlap", trait.name, score)


def has_unknown_overlap(trait: TraitResults, score: str) -> bool:
    may_overlap = score in trait.study.scores and trait.study.scores[score].may_overlap
    return may_overlap and not has_detected_overlap(trait, score)


def _format_answer(trait: TraitResults, evidence: Evidence) -> str:
    score, headline, sample_text = (
        format_name(trait.score),
        trait.get_headline(),
        _describe_target_samples(trait),
    )
    interval = f"95% CI {headline.interval}" if headline.interval else "no interval"
    metric_text = f"{headline.label} {headline.value_text}, {interval}"
    p_text = f"p = {format_log_p_value(trait.get_neg_log10_p())}"
    covariate_text = f" beyond {trait.describe_covariates()}" if trait.describe_covariates() else ""
    if evidence == "unknown":
        return f"The {headline.label} could not be estimated."
    if evidence == "none":
        return (
            f"There is no evidence that {score} predicts {trait.name}{covariate_text} "
            f"({metric_text}; {p_text}), in {sample_text}."
        )
    if evidence == "reversed":
        direction_text = "lower risk" if trait.family.has_events else "lower values"
        return (
            f"The score {score} predicts in the wrong direction: higher scores go with {direction_text} "
            f"({metric_text}; {p_text}), in {sample_text}. Its sign was not changed."
        )
    if trait.is_headline_ratio:
        quantity = "hazard" if trait.family.has_time else "odds"
        adjusted = f", adjusted for {trait.describe_covariates()}" if covariate_text else ""
        claim = (
            f"Each SD of the score {score} multiplies the {quantity} by {headline.value_text} "
            f"({interval}){adjusted}"
        )
    else:
        variance = "variance in liability" if trait.settings.prevalence else "variance"
        claim = (
            f"The score {score} explains {format_percent(headline.value)} of the "
            f"{variance}{covariate_text} ({metric_text})"
        )
    caveats = {
        "weak": f" The evidence is weak: {p_text}, but the interval does not rule out no gain.",
        "untested": " No test was possible, so this may be chance.",
    }
    return f"{claim}, in {sample_text}.{caveats.get(evidence, '')}"


def _iter_qualifiers(trait: TraitResults) -> Iterator[str]:
    """Yield the sentences without which the headline would be misread."""
    if has_detected_overlap(trait, trait.score):
        yield f"This figure is inflated: some of these {trait.plural_noun} were in a GWAS behind the score."
    if design := trait.describe_design():
        yield f"The analysis is {format_list(design)}."
    if gain := trait.transformed.get_headline():
        yield f"The trait is heavily skewed: on the {trait.transform_name} scale, the {gain.label} is {gain}."
    if gain := trait.get_estimate("uno_c_index" if trait.family.has_time else "auc", "baseline_incremental"):
        yield f"Added to {format_name(trait.baseline_name)}, the score changes {gain.label} by {gain}."
    frozen = [trait.get_estimate(metric, "frozen") for metric in ("observed_expected", "calibration_slope")]
    if figures := [f"{estimate.label} is {estimate}" for estimate in frozen if estimate]:
        yield f"For the stored model without refitting, {format_list(figures)}; the ideal is 1."
    if trait.has_diagnostic("ancestry_not_adjusted", trait.name):
        yield "Ancestry is not adjusted for."


def _describe_family_effect(trait: TraitResults) -> str:
    effect = trait.get_estimate(trait.family.effect_metric, "within_family")
    return f"Within families, the {effect.label} is {effect}." if effect else ""


def _describe_target_samples(trait: TraitResults) -> str:
    settings = trait.study.scores.get(trait.score)
    if settings is None or settings.may_overlap or has_detected_overlap(trait, trait.score):
        return trait.describe_sample()
    if settings.is_external:
        return f"{trait.describe_sample()} declared to have had no part in building it"
    if trait.study.split.folds:
        return f"{trait.describe_sample()}, each scored by weights learned without them"
    return f"{trait.describe_sample()} whose outcomes played no part in building it"


def _describe_effect(trait: TraitResults) -> str:
    effect = trait.get_effect()
    if not effect or trait.is_headline_ratio:
        return ""
    if trait.family.has_events:
        return f"Each SD of the score multiplies the odds by {effect}."
    return f"Each SD of the score goes with a difference of {effect} in {trait.name}."


def _describe_discrimination(trait: TraitResults) -> str:
    if not trait.describe_covariates():
        # A fitted model would flip the sign of a reversed score, and hide the reversal.
        score_only = trait.get_discrimination("score")
        return f"The {score_only.label} is {score_only}." if score_only and trait.family.has_events else ""
    covariates_only, full = trait.get_discrimination("covariates"), trait.get_discrimination("full")
    if not (covariates_only and full):
        return ""
    return (
        f"The {full.label} is {covariates_only.value_text} from covariates alone, and "
        f"{full.value_text} with the score too."
    )


def _describe_scale(trait: TraitResults) -> str:
    if not trait.family.has_controls or trait.is_headline_ratio:
        return ""
    if trait.settings.prevalence:
        return f"The liability scale assumes a prevalence of {100 * trait.settings.prevalence:g}%."
    return (
        "This R² is on the observed scale, so it depends on this sample's share of cases. For liability R², "
        "which compares across studies, give the population's `prevalence` (`--prevalence` in a command)."
    )


def _describe_groups(trait: TraitResults) -> list[str]:
    """Describe the level sizes of the first grouping column, and every heterogeneous effect."""
    rows = trait.get_rows("group_tests", score=trait.score)
    first_column_rows = [row for row in rows if row.column == rows[0].column]
    levels = [
        f"{format_count(row.n)} in {format_name(row.level)}"
        for row in first_column_rows
        if math.isfinite(row.n)
    ]
    sentences = [f"By {rows[0].column}, there are {format_list(levels)}."] if levels else []
    heterogeneous_columns = {row.column: row.p_heterogeneity for row in rows if row.p_heterogeneity < ALPHA}
    return sentences + [
        f"The effect differs by {name} (p = {format_p_value(p)})."
        for name, p in heterogeneous_columns.items()
    ]


def _list_overlap_warnings(trait: TraitResults) -> list[str]:
    names = [format_name(name) for name in trait.scores if has_unknown_overlap(trait, name)]
    text = (
        f"Overlap unknown: if any of these {trait.plural_noun} helped to build {format_list(names)}, "
        f"{'their' if names[1:] else 'its'} figures are too high. "
        "If you know, set `overlap` to `none` or to a file of their IDs."
    )
    return [text] if names else []
