"""Join polygenic scores to the held-out target phenotypes."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from prsflow.ancestry.normalization import (
    ScoreNormalizer,
    apply_normalizers,
    compute_genetic_distance,
    fit_normalizers,
)
from prsflow.cohort.membership import Cohort, ScoreValues, select_scores
from prsflow.core.arrays import Floats
from prsflow.core.diagnostics import Diagnostic, create_info
from prsflow.domain.settings import PhenotypeSettings
from prsflow.domain.traits import TARGET
from prsflow.evaluation.target import Target
from prsflow.io.phenotypes.table import PhenotypeTable

Normalizers = dict[tuple[str, str], ScoreNormalizer]


def sum_score_shards(
    pairs: Sequence[tuple[str, str]], phenotypes: PhenotypeTable, shards: Iterable[Mapping[tuple, Floats]]
) -> ScoreValues:
    """Return the scores of `pairs`: the sums over `shards`, or the columns of the sample tables."""
    sums: dict[tuple, Floats] = {(None, name): values for name, values in phenotypes.scores.items()}
    for shard in shards:
        for key, partial_sum in shard.items():
            sums[key] = sums.get(key, 0) + partial_sum
    return {pair: sums[pair] if pair in sums else sums[None, pair[1]] for pair in pairs}


def normalize_by_ancestry(
    cohort: Cohort, scores: ScoreValues, reference_normalizers: Normalizers | None = None
) -> tuple[ScoreValues, Normalizers]:
    """Normalize by `reference_normalizers` or, for the other scores, by a fit on the target set.

    The scores of the other sets are in-sample, and overdispersed.
    """
    pcs, normalizers = cohort.normalization_pcs, dict(reference_normalizers or {})
    if pcs is None:
        return {}, {}
    for trait in dict.fromkeys(trait for trait, _ in scores):
        if pairs := [pair for pair in scores if pair[0] == trait and pair not in normalizers]:
            values = np.column_stack([scores[pair] for pair in pairs])
            fit_mask = (cohort.assignment.sets == TARGET) & np.isfinite(values).all(axis=1)
            fits = zip(pairs, fit_normalizers(values, pcs, fit_mask), strict=True)
            normalizers |= {pair: normalizer for pair, normalizer in fits if normalizer}
    normalized = apply_normalizers([normalizers.get(pair) for pair in scores], list(scores.values()), pcs)
    return dict(zip(scores, normalized, strict=True)), normalizers


def measure_genetic_distance(
    cohort: Cohort, score_names: Sequence[str], has_gwas: bool, gwas_positions: Mapping[str, Floats]
) -> tuple[Floats | None, Diagnostic | None]:
    """Return each sample's distance from the ancestry of a GWAS, and a note unless that is the study's own.

    The GWAS is the headline score's, else the study's own, else the first in `gwas_positions`.
    """
    pcs = cohort.ancestry_pcs
    if pcs is None:
        return None, None
    name = next((name for name in score_names if name in gwas_positions), None)
    if has_gwas and name != score_names[0]:
        mask = cohort.training_mask if cohort.assignment.folds is None else cohort.included_mask
        return compute_genetic_distance(pcs, mask), None
    if name is None:
        template = (
            "Genetic distance is from the cohort's centre, because the ancestry of the GWAS is unknown."
        )
        note = create_info("genetic_distance_origin", template, origin="cohort")
        return compute_genetic_distance(pcs, cohort.included_mask), note
    template = (
        "Genetic distance is from the ancestry that the allele frequencies of the GWAS of '{name}' imply."
    )
    note = create_info("genetic_distance_origin", template, origin="gwas", name=name)
    position = gwas_positions[name]
    return compute_genetic_distance(pcs[:, : len(position)], cohort.included_mask, position), note


def standardize_across_folds(
    cohort: Cohort, phenotypes: PhenotypeTable, scores: ScoreValues, fitted_scores: Collection[str]
) -> ScoreValues:
    """Give each cross-validated score mean 0 and SD 1 among the evaluated samples of every fold.

    Each fold's scores come from different weights, so their raw sums are not comparable. A sample in no fold
    is scored with the first fold's weights.
    """
    folds, standardized = cohort.assignment.folds, dict(scores)
    if folds is None:
        return standardized
    for (trait, name), values in scores.items():
        if name in fitted_scores:
            evaluated_mask = (folds > 0) & phenotypes.complete_masks[trait] & np.isfinite(values)
            standardized[trait, name] = column = np.full_like(values, np.nan)
            for fold in np.unique(folds[evaluated_mask]):
                reference, fold_mask = values[evaluated_mask & (folds == fold)], np.maximum(folds, 1) == fold
                deviation = reference.std(ddof=1) if np.ptp(reference) else np.inf
                column[fold_mask] = (values[fold_mask] - reference.mean()) / deviation
    return standardized


def build_target(
    trait: str,
    settings: PhenotypeSettings,
    phenotypes: PhenotypeTable,
    cohort: Cohort,
    *,
    score_names: Sequence[str],
    fitted_scores: Collection[str],
    scores: ScoreValues,
    normalized_scores: ScoreValues,
    quantile_reference: str,
    min_cell_count: int,
    distance: Floats | None = None,
) -> Target:
    """`score_names` has the headline score first. `fitted_scores` were fitted or tuned in this cohort."""
    data, _ = cohort.select_target_data(phenotypes, trait, select_scores(scores, trait))
    indices, folds, pcs = data.sample_indices, cohort.assignment.folds, cohort.ancestry_pcs
    trait_settings, sibships = settings.traits[trait], cohort.assignment.sibships
    fixed_scores = frozenset(score_names).difference(fitted_scores)
    groups = phenotypes.groups | ({"genetic_ancestry": cohort.reference.labels} if cohort.reference else {})
    return Target(
        trait=data,
        scores={name: scores[trait, name][indices] for name in score_names},
        prevalence=trait_settings.prevalence,
        group_prevalence=trait_settings.group_prevalence,
        horizon=trait_settings.horizon,
        groups={column: levels[indices] for column, levels in groups.items()},
        normalised={
            name: normalized_scores[trait, name][indices] for name in score_names if normalized_scores
        },
        pcs=None if pcs is None else pcs[indices],
        distance=None if distance is None else distance[indices],
        folds=folds[indices] if folds is not None and len(fixed_scores) < len(score_names) else None,
        fixed_scores=fixed_scores,
        baseline_risk=phenotypes.baseline_risks[trait][indices] if trait_settings.baseline_risk else None,
        risk_thresholds=tuple(sorted(set(trait_settings.risk_thresholds))),
        covariate_values=phenotypes.get_covariate_values(trait, indices),
        interactions=tuple(trait_settings.interactions),
        transform=trait_settings.transform,
        sibships=None if sibships is None else sibships[indices],
        quantile_reference=quantile_reference,
        min_cell_count=min_cell_count,
    )
