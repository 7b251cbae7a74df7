"""From a target and its bootstrap replicates to the evaluation's tables and diagnostics."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd

from prsflow.core.diagnostics import Diagnostic, SampleCount, create_info, create_warning
from prsflow.core.parallel import limit_blas_threads, map_ordered
from prsflow.domain.results import ResultTables, concat_tables
from prsflow.evaluation.assessment import Assessment, assess_scores
from prsflow.evaluation.bootstrap import BootstrapShard, gather_replicates
from prsflow.evaluation.comparisons import (
    MAX_SCORES_FOR_ALL_PAIRS,
    build_added_value_table,
    build_comparison_table,
    build_group_test_table,
)
from prsflow.evaluation.inference import to_ratio
from prsflow.evaluation.metric_table import (
    build_coefficient_table,
    build_metric_rows,
    build_placeholder_rows,
    estimate_model_aucs,
    supports_delong,
)
from prsflow.evaluation.metrics import METRICS, list_metrics
from prsflow.evaluation.nested_models import NestedModels
from prsflow.evaluation.quantiles import build_quantile_tables
from prsflow.evaluation.target import (
    MIN_EXCESS_SAMPLES,
    MIN_FAMILIES,
    MIN_LEVEL_CASES,
    MIN_LEVEL_SAMPLES,
    MIN_TARGET_CASES,
    MIN_TARGET_SAMPLES,
    Subset,
    Target,
    create_subsets,
)

MIN_RELIABLE_CASES = 20
MIN_RELIABLE_FAMILIES = 20
MAX_FAILURE_RATE = 0.05
MIN_SCORES_FOR_SELECTION_BIAS = 3


def check_target(overall: Subset) -> Iterator[Diagnostic]:
    """Yield the diagnostics of the subset of all target samples."""
    if not overall.is_estimable:
        yield create_warning(
            "target_not_estimable",
            "No metric can be estimated. The target set requires at least {min_samples} samples, "
            "{min_excess} more samples than covariates, and a non-constant trait, with at least {min_cases} "
            "cases and controls where applicable. With `strata`, only those where the outcome varies count.",
            min_samples=MIN_TARGET_SAMPLES,
            min_excess=MIN_EXCESS_SAMPLES,
            min_cases=MIN_TARGET_CASES,
        )
        return
    yield from _check_sample_size(overall)
    yield from _describe_design(overall)
    score_names = list(overall.target.scores)
    if any(map(overall.is_cross_fitted, score_names)):
        yield create_info(
            "cross_fitted_variance",
            "Cross-fitted scores are standardised within each fold. The folds' training sets overlap, so "
            "the variances of their intervals and tests are doubled.",
        )
    if len(score_names) >= MIN_SCORES_FOR_SELECTION_BIAS:
        yield create_info(
            "multiple_scores",
            "{score_count} scores were evaluated in the same samples, so the best estimate is inflated by "
            "selection. Report the prespecified score, and compare scores by their adjusted p-values.",
            score_count=len(score_names),
        )
    if len(score_names) > MAX_SCORES_FOR_ALL_PAIRS:
        yield create_info(
            "added_value_pairs_limited",
            "With more than {max_scores} scores, added value is tested against '{reference}' only.",
            max_scores=MAX_SCORES_FOR_ALL_PAIRS,
            reference=score_names[0],
        )


def check_levels(levels: Sequence[Subset]) -> Iterator[Diagnostic]:
    """Yield the diagnostics of the `levels` of a grouping column."""
    if skipped_count := sum(not level.is_estimable for level in levels):
        yield create_info(
            "levels_not_estimable",
            "{skipped_count} of the {level_count} levels of '{column}' cannot be estimated, and are marked "
            "too_few. A level requires {min_samples} samples and a non-constant trait, with {min_cases} "
            "cases and controls where applicable.",
            skipped_count=skipped_count,
            level_count=len(levels),
            column=levels[0].column,
            min_samples=MIN_LEVEL_SAMPLES,
            min_cases=MIN_LEVEL_CASES,
        )


def check_score(assessment: Assessment) -> Iterator[Diagnostic]:
    """Yield the diagnostics of a score in all target samples."""
    for code, template in _iter_score_warnings(assessment):
        yield create_warning(code, template, score=assessment.name)
    failed_mask = assessment.failed_mask
    if failed_mask.any():
        create_diagnostic = create_warning if failed_mask.mean() > MAX_FAILURE_RATE else create_info
        yield create_diagnostic(
            "failed_replicates",
            "{failed_count} of {replicate_count} bootstrap replicates could not be fitted, because the trait "
            "or the score is constant in them. The intervals use the remaining replicates.",
            score=assessment.name,
            failed_count=int(failed_mask.sum()),
            replicate_count=len(failed_mask),
        )


def _describe_design(overall: Subset) -> Iterator[Diagnostic]:
    family = overall.trait.outcome.family
    if overall.strata is not None:
        yield create_info(
            "stratified_models",
            "The target set has {stratum_count} strata, so effects are from {model}.",
            stratum_count=len(overall.strata),
            model=family.select(
                quantitative="a linear model with fixed effects, and R2 counts the strata as covariates",
                binary="a logistic model that conditions on them, and the AUC is measured within strata",
                survival="a stratified Cox model, and the C-index is measured within strata",
            ),
        )
    if overall.target.is_matched and family.has_controls:
        yield create_info(
            "matched_sets",
            "The strata are matched sets, whose case fraction is fixed by design. R2 is therefore not "
            "reported, and the headline is the conditional odds ratio per SD.",
        )
    if overall.weights is not None:
        yield create_info(
            "weighted_models",
            "Estimates use the sampling weights, whose design effect (Kish) is {design_effect:.2f}. Counts "
            "are not weighted.",
            design_effect=float((overall.weights**2).mean()),
        )


def _check_sample_size(overall: Subset) -> Iterator[Diagnostic]:
    outcome = overall.trait.outcome
    if outcome.case_count is not None:
        control_count = len(overall.trait) - outcome.case_count if outcome.family.has_controls else np.inf
        if min(outcome.case_count, control_count) < MIN_RELIABLE_CASES:
            yield create_warning(
                "few_target_cases",
                "The target set has fewer than {threshold} {status}, so estimates and intervals are "
                "imprecise.",
                threshold=MIN_RELIABLE_CASES,
                status="controls" if control_count < outcome.case_count else outcome.family.case_noun,
            )
    if not overall.allows_intervals:
        yield create_warning(
            "too_few_families",
            "The target set has fewer than {min_families} families, so no interval or test is computed. "
            "Families that share a matched set count as one. Check that FID identifies families, not sites "
            "or batches.",
            min_families=MIN_FAMILIES,
        )
    elif overall.has_relatives and overall.effective_cluster_count < MIN_RELIABLE_FAMILIES:
        yield create_warning(
            "few_effective_families",
            "The target set has {family_count} families, equivalent to {effective_count:.0f} of equal size. "
            "Intervals are widened accordingly, but remain approximate.",
            family_count=SampleCount(len(overall.cluster_weights)),
            effective_count=SampleCount(round(overall.effective_cluster_count)),
        )


def _iter_score_warnings(assessment: Assessment) -> Iterator[tuple[str, str]]:
    """Yield the code and the template of each warning."""
    subset, effect = assessment.subset, assessment.effect
    if assessment.is_constant:
        yield "constant_score", "The score is constant in the target set, so its effect per SD is undefined."
    elif assessment.is_collinear:
        yield (
            "score_collinear_with_covariates",
            "The score is collinear with the covariates or strata, so it has no incremental value. Check "
            "that `covariates` does not include the score.",
        )
    elif effect.limits[1] < 0:
        yield (
            "reversed_score",
            "The score predicts in the wrong direction: a higher score is associated with lower values or "
            "lower risk. R2 does not show the sign. Check the effect allele of the weights, and the coding "
            "of the trait.",
        )
    if not assessment.is_collinear and subset.allows_intervals and np.isnan(effect.reported["ci_low"]):
        yield (
            "unbounded_effect",
            "The effect per SD is too large or too uncertain for a confidence interval. Check that the score "
            "has no extreme outliers, and that neither it nor a covariate was computed from the trait.",
        )
    if effect.is_penalized:
        yield (
            "complete_separation",
            "The score and the covariates separate cases from non-cases completely, so the effect is Firth's "
            "penalised estimate. Few cases with many covariates can cause this. Otherwise, check that "
            "neither the score nor a covariate was computed from the trait.",
        )
    metrics = list_metrics(subset.target)
    if METRICS["r2"] in metrics and assessment.compute_estimate(METRICS["r2"], "covariates") > 1 - 1e-8:
        yield (
            "trait_collinear_with_covariates",
            "The covariates determine the trait, so no score has incremental value. Check that `covariates` "
            "does not include the trait.",
        )
    if (
        METRICS["liability_r2"] in metrics
        and not assessment.compute_estimate(METRICS["liability_r2"], "full") <= 1
    ):
        yield (
            "liability_r2_out_of_range",
            "The liability-scale R2 of the full model is not reported: Lee's formula exceeds 1 for so strong "
            "a model at this prevalence. Check `prevalence`, or report the AUC.",
        )


HISTOGRAM_BINS = 30


def evaluate_target(
    target: Target, shards: Sequence[BootstrapShard], *, quantile_count: int, threads: int
) -> ResultTables:
    """Evaluate every score, in all samples and in each group. `shards` come from all bootstrap jobs."""
    overall, *levels = create_subsets(target)
    results: list[ResultTables | Diagnostic] = list(check_target(overall))
    assessments_by_group: dict[str, list[Assessment]] = {}
    with limit_blas_threads():
        for subset in (overall, *levels):
            if subset.is_estimable:
                replicates = gather_replicates(shards, subset_index=len(assessments_by_group))
                assessments_by_group[subset.group] = assess_scores(NestedModels(subset), replicates)
                results.append(_build_subset_tables(assessments_by_group[subset.group], threads))
            else:
                rows = [row for name in target.scores for row in build_placeholder_rows(subset, name)]
                results.append(ResultTables(metrics=pd.DataFrame(rows)))
        if overall.is_estimable:
            build_tables = partial(_build_score_tables, quantile_count=quantile_count)
            results += map_ordered(build_tables, assessments_by_group[overall.group], threads)
            results.append(ResultTables(added_value=build_added_value_table(overall, threads)))
        for column in dict.fromkeys(level.column for level in levels):
            column_levels = [level for level in levels if level.column == column]
            group_tests = build_group_test_table(overall, column_levels, assessments_by_group)
            results.append(ResultTables(*check_levels(column_levels), group_tests=group_tests))
    return concat_tables(results).with_labels(trait=target.trait.name)


def _build_subset_tables(assessments: Sequence[Assessment], threads: int) -> ResultTables:
    subset = assessments[0].subset
    model_aucs = estimate_model_aucs(subset) if supports_delong(subset) else {}
    rows_by_score = map_ordered(partial(build_metric_rows, model_aucs=model_aucs), assessments, threads)
    counts = [
        (assessment.name, subset.group, len(assessment.failed_mask), int(assessment.failed_mask.sum()))
        for assessment in assessments
    ]
    return ResultTables(
        metrics=pd.DataFrame([row for rows in rows_by_score for row in rows]),
        comparisons=build_comparison_table(assessments, model_aucs),
        bootstrap_summary=pd.DataFrame(counts, columns=["score", "group", "replicates", "failed"]),
    )


def _build_score_tables(assessment: Assessment, quantile_count: int) -> ResultTables:
    quantile_tables = build_quantile_tables(assessment.subset, assessment.name, quantile_count)
    coefficients = ResultTables(coefficients=build_coefficient_table(assessment)).with_labels(
        score=assessment.name
    )
    return concat_tables(
        [*check_score(assessment), quantile_tables, coefficients, _build_histogram(assessment)]
    )


def _build_histogram(assessment: Assessment) -> ResultTables | None:
    """Return the histogram of the headline metric's replicates, or None if they do not vary."""
    metric, model = assessment.subset.target.headline_metric
    if metric == assessment.subset.trait.outcome.family.effect_metric:
        replicates = to_ratio(assessment.effect_replicates)
    else:
        replicates = assessment.compute_replicates(METRICS[metric], model)
    replicates = replicates[np.isfinite(replicates)]
    if not len(replicates) or np.ptp(replicates) < 1e-9 * replicates.max(initial=1):
        return None
    counts, edges = np.histogram(replicates, HISTOGRAM_BINS)
    bins = pd.DataFrame({"low": edges[:-1], "high": edges[1:], "count": counts})
    return ResultTables(bootstrap_histogram=bins).with_labels(
        score=assessment.name, metric=metric, model=model
    )
