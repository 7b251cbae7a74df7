"""Place a cohort in a labelled reference panel: its PCs, genetic ancestry and score distributions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from prsflow.ancestry.classification import UNASSIGNED, AncestryClassifier
from prsflow.ancestry.normalization import PCBasis, ScoreNormalizer
from prsflow.ancestry.pca import PrincipalComponents, compute_principal_components, prune_variants
from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.diagnostics import Diagnostic, SampleCount, create_info, create_warning
from prsflow.core.errors import InputError
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.results import ResultTables
from prsflow.domain.weights import Weights
from prsflow.io.phenotypes.labels import MIN_POPULATION_SAMPLES
from prsflow.qc import MAX_STRUCTURE_VARIANTS, GenotypeCounts, count_genotypes, thin_evenly
from prsflow.relatedness.families import SECOND_DEGREE, select_unrelated_samples
from prsflow.relatedness.kinship import find_relatives
from prsflow.scoring.scores import compute_scores

MIN_REFERENCE_VARIANTS = 100
MIN_SCORE_COVERAGE = 0.75
_MIN_RELATIVE_CALL_RATE = 0.9
_MIN_VARIANCE_SAMPLES = 30


@dataclass(frozen=True)
class ReferencePanel:
    """A panel's samples under the cohort's variant table. Only `variant_indices` can be read."""

    genotypes: Genotypes
    variant_indices: Integers

    @classmethod
    def from_genotypes(
        cls, panel: Genotypes, cohort: Genotypes, sample_mask: Mask, threads: int, chains: Sequence[str] = ()
    ) -> ReferencePanel:
        from prsflow.ld.reference_panel import align_reference_panel

        indices = np.arange(cohort.variant_count)
        return cls(*align_reference_panel(panel, cohort, indices, sample_mask, threads, chains, "reference"))


@dataclass(frozen=True)
class ReferenceProjection:
    """`pcs`, `labels` and `probabilities` are of the cohort's samples; `panel_*` are of the panel's."""

    pcs: Floats
    labels: np.ndarray
    probabilities: Floats
    classifier: AncestryClassifier
    panel_pcs: Floats
    panel_labels: np.ndarray
    panel_unrelated_mask: Mask


def project_onto_reference(
    genotypes: Genotypes,
    sample_mask: Mask,
    panel: ReferencePanel,
    panel_labels: np.ndarray,
    *,
    component_count: int,
    seed: int,
    threads: int,
) -> tuple[PrincipalComponents, ReferenceProjection, ResultTables]:
    """Fit PCs and a classifier on the panel's unrelated samples, and apply both to `sample_mask`."""
    counts = _select_common_variants(genotypes, sample_mask, panel, threads)
    panel_indices = np.arange(panel.genotypes.sample_count)
    pairs = find_relatives(
        panel.genotypes, counts, panel_indices, cutoff=SECOND_DEGREE, seed=seed, threads=threads
    ).pairs
    unrelated_mask = select_unrelated_samples(
        np.ones(len(panel_indices), bool), pairs, panel.genotypes.samples["IID"]
    )
    if unrelated_mask.mean() < 0.1:
        unrelated_mask[:] = True
    unrelated_indices = np.flatnonzero(unrelated_mask)
    variant_indices = prune_variants(panel.genotypes, counts, unrelated_indices, seed=seed, threads=threads)
    if len(variant_indices) < MIN_REFERENCE_VARIANTS:
        raise InputError(
            f"`reference` and the genotypes have {len(variant_indices):,} shared variants after LD "
            f"pruning; {MIN_REFERENCE_VARIANTS} are required. Use genome-wide files, or remove `reference`."
        )
    components = compute_principal_components(
        panel.genotypes,
        variant_indices,
        panel_indices,
        component_count=component_count,
        unrelated_indices=unrelated_indices,
        pairs=pairs,
        seed=seed,
        threads=threads,
    )
    panel_labels, diagnostics = _drop_small_populations(panel_labels)
    classifier = AncestryClassifier.fit(components.values, panel_labels, components.model.shrinkage)
    pcs = np.where(sample_mask[:, None], components.model.project(genotypes, threads=threads), np.nan)
    labels, probabilities = classifier.predict(pcs)
    projection = ReferenceProjection(
        pcs, labels, probabilities, classifier, components.values, panel_labels, unrelated_mask
    )
    summary = create_info(
        "reference_pca",
        "PCs were fitted on {sample_count:,} reference samples and {variant_count:,} LD-pruned variants, and "
        "genetic ancestry was assigned among {population_count} populations.",
        sample_count=SampleCount(len(components.fitted_indices)),
        variant_count=len(variant_indices),
        population_count=len(classifier.populations),
    )
    rows = [
        (name, np.count_nonzero(labels == name), np.count_nonzero(panel_labels == name))
        for name in (*classifier.populations, UNASSIGNED)
    ]
    sizes = pd.DataFrame(rows, columns=["population", "n", "reference_n"])
    return (
        replace(components, values=pcs),
        projection,
        ResultTables(summary, *diagnostics, genetic_ancestry=sizes),
    )


def _select_common_variants(
    genotypes: Genotypes, sample_mask: Mask, panel: ReferencePanel, threads: int
) -> GenotypeCounts:
    """Return the panel's counts of the autosomal variants that are well called in both.

    The cohort's allele frequencies are not used, so that a cohort of any size or ancestry gets the same PCs.
    """
    variants = genotypes.variants.take(panel.variant_indices)
    mask = genotypes.genome.is_autosome(variants["chromosome"]) & ~(variants["info"] < 0.8).to_numpy()
    indices = thin_evenly(panel.variant_indices[mask], MAX_STRUCTURE_VARIANTS)
    counts = count_genotypes(panel.genotypes, indices, np.ones(panel.genotypes.sample_count, bool), threads)
    keep_mask = counts.minor_allele_frequency >= 0.01
    for call_count in (
        counts.call_count,
        genotypes.compute_moments(indices, sample_mask, threads).called_count,
    ):
        keep_mask &= call_count >= max(
            _MIN_RELATIVE_CALL_RATE * np.median(call_count) if len(indices) else 0, 1
        )
    return counts.take(keep_mask)


def _drop_small_populations(labels: np.ndarray) -> tuple[np.ndarray, list[Diagnostic]]:
    """A panel's own label 'unassigned' denotes no population."""
    labels = np.where(labels == UNASSIGNED, "", labels)
    sizes = pd.Series(labels[labels != ""]).value_counts()
    names = sorted(sizes.index[sizes < MIN_POPULATION_SAMPLES])
    if not names:
        return labels, []
    warning = create_warning(
        "small_reference_populations",
        "Reference populations with under {min_count} samples are never assigned: {names}.",
        min_count=MIN_POPULATION_SAMPLES,
        names=names,
    )
    return np.where(np.isin(labels, names), "", labels), [warning]


def fit_reference_normalizers(
    genotypes: Genotypes,
    panel: ReferencePanel,
    projection: ReferenceProjection,
    weights: list[Weights],
    scores: list[Floats],
    fit_mask: Mask,
    threads: int,
) -> list[ScoreNormalizer | None]:
    """Fit each score's normalizer on the panel; None if that covers too little of its squared weights.

    The variants that the panel lacks would shift every sample. Their mean, as a linear function of the PCs,
    and their effect on the variance are therefore estimated from `scores` in the cohort's `fit_mask`.
    """
    masks = [np.isin(score_weights.variant_indices, panel.variant_indices) for score_weights in weights]
    squares = [np.ptp(score_weights.by_dosage, axis=1) ** 2 for score_weights in weights]
    covered = [
        index
        for index, mask in enumerate(masks)
        if mask.any() and squares[index][mask].sum() >= MIN_SCORE_COVERAGE * squares[index].sum()
    ]
    normalizers: list[ScoreNormalizer | None] = [None] * len(weights)
    if not covered:
        return normalizers
    panel_scores = compute_scores(
        panel.genotypes, [_take_weights(weights[i], masks[i]) for i in covered], threads
    )
    remainders = compute_scores(genotypes, [_take_weights(weights[i], ~masks[i]) for i in covered], threads)
    for index, panel_score, remainder in zip(covered, panel_scores.T, remainders.T, strict=True):
        mask = fit_mask & np.isfinite(scores[index]) & np.isfinite(projection.pcs).all(axis=1)
        if not mask.any():
            continue
        basis = PCBasis.fit(projection.pcs, mask)
        design = basis.build_design(projection.pcs[mask])
        expected = (
            basis.build_design(projection.panel_pcs) @ (remainder[mask] @ design) + weights[index].offset
        )
        normalizer = ScoreNormalizer.fit(
            panel_score + expected, projection.panel_pcs, projection.panel_unrelated_mask
        )
        if mask.sum() >= _MIN_VARIANCE_SAMPLES and not masks[index].all():
            total, common = (
                np.var(values - design @ (values @ design))
                for values in (scores[index][mask], (scores[index] - remainder)[mask])
            )
            normalizer = replace(
                normalizer, residual_variance=float(normalizer.residual_variance * total / (common or 1))
            )
        normalizers[index] = normalizer
    return normalizers


def _take_weights(weights: Weights, mask: Mask) -> Weights:
    return Weights(weights.variant_indices[mask], weights.by_dosage[mask], weights.frequency[mask])
