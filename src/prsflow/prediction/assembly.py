"""Assemble a study's weights, PCA and normalisations into a model that describes no single sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from prsflow.ancestry.classification import AncestryClassifier, AncestryRange, compute_dispersions
from prsflow.ancestry.normalization import ScoreNormalizer
from prsflow.ancestry.pca import PCAModel
from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.domain.genotypes.blocks import Block, QuantizedMatrix
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.weights import Weights, compute_expected_weights
from prsflow.prediction.model import KEY_COLUMNS, AncestryModel, Normalization, StoredModel, StoredScore
from prsflow.qc import thin_evenly
from prsflow.scoring.scores import compute_covered_scores

MIN_RANGE_VARIANTS = 800  # With fewer, sampling noise in the dispersion exceeds that between ancestries.
_MAX_RANGE_VARIANTS = 10_000
_MIN_SAMPLES_PER_PC = 10

ScoreKey = tuple[str, str]


@dataclass(frozen=True)
class StudySamples:
    """`pcs` is [samples, PCs], as `pca_model` projects any sample, with no columns if that is None.

    `corrects_shrinkage` tells whether that projection divides by the shrinkage. `fold_indices` is each
    sample's fit under cross-validation, or -1.
    """

    included_mask: Mask
    target_mask: Mask
    pcs: Floats
    pca_model: PCAModel | None = None
    corrects_shrinkage: bool = False
    classifier: AncestryClassifier | None = None
    fold_indices: Integers | None = None


def assemble_model(
    genotypes: Genotypes,
    fits_by_key: Mapping[ScoreKey, Sequence[Weights]],
    normalizers: Mapping[ScoreKey, ScoreNormalizer],
    samples: StudySamples,
    *,
    min_cell_count: int,
    threads: int,
) -> StoredModel:
    """Return a model of each score's last fit, without outcome models. `normalizers` are the study's own."""
    pca_model, pcs = samples.pca_model, samples.pcs
    included_mask = samples.included_mask & np.isfinite(pcs).all(axis=1)
    if np.count_nonzero(included_mask & samples.target_mask) < max(min_cell_count, 2):
        fits_by_key, pca_model, pcs = {}, None, pcs[:, :0]
    panel_indices = pca_model.variant_indices if pca_model else np.zeros(0, np.int64)
    variant_indices = np.unique(
        np.concatenate([panel_indices, *(fits[-1].variant_indices for fits in fits_by_key.values())])
    )
    pc_means = pcs[included_mask].mean(axis=0) if pcs.shape[1] else np.zeros(0)
    frequency, slopes = _regress_dosages(
        genotypes, variant_indices, pcs - pc_means, included_mask, min_cell_count, threads
    )
    scores = []
    for key, fits in fits_by_key.items():
        weights = fits[-1]
        offsets = np.searchsorted(variant_indices, weights.variant_indices)
        fill_frequency = weights.frequency.copy()
        if (is_unknown := np.isnan(fill_frequency)).any():  # As `compute_scores` fills them.
            moments = genotypes.compute_moments(weights.variant_indices[is_unknown], threads=threads)
            fill_frequency[is_unknown] = moments.frequency
        by_code = np.column_stack(
            [weights.by_dosage, compute_expected_weights(weights.by_dosage, fill_frequency)]
        )
        score = StoredScore(*key, offsets, by_code, weights.offset, 0.0, None, None, [], [])
        normalizer = normalizers.get(key) if len(fits) == 1 else None
        normalizer = normalizer or _fit_normalizer(genotypes, fits, replace(samples, pcs=pcs), threads)
        if normalizer and normalizer.residual_variance:
            independent_variance = float(2 * frequency[offsets] * (1 - frequency[offsets]) @ score.effects**2)
            score = replace(
                score,
                normalization=_to_normalization(
                    normalizer, pcs[included_mask & samples.target_mask], independent_variance
                ),
            )
        scores.append(score)
    variants = genotypes.variants.iloc[variant_indices][KEY_COLUMNS].assign(frequency=frequency)
    if pca_model:
        ancestry = _store_pca(pca_model, np.searchsorted(variant_indices, panel_indices), samples)
    else:
        is_common = genotypes.genome.is_autosome(variants["chromosome"]) & (np.abs(frequency - 0.5) <= 0.45)
        common_offsets = thin_evenly(np.flatnonzero(is_common), _MAX_RANGE_VARIANTS)
        ancestry = AncestryModel(
            common_offsets,
            frequency[common_offsets],
            np.zeros((len(common_offsets), 0)),
            np.zeros(0),
            None,
            None,
        )
    indices = variant_indices[ancestry.variant_indices]
    if len(indices) >= MIN_RANGE_VARIANTS:
        dispersions = compute_dispersions(genotypes, indices, ancestry.frequencies, threads)
        mask = included_mask & np.isfinite(dispersions)
        ancestry = replace(ancestry, ancestry_range=AncestryRange.fit(pad_pcs(pcs[mask]), dispersions[mask]))
    missing_fractions = _measure_missing_calls(genotypes, indices, samples.target_mask, threads)
    variants = variants.reset_index(drop=True)
    return StoredModel(variants, slopes, pc_means, ancestry, scores, None, None, *missing_fractions)


def _measure_missing_calls(
    genotypes: Genotypes, variant_indices: Integers, sample_mask: Mask, threads: int
) -> tuple[float, float]:
    """Return the mean missing fraction in `sample_mask`, and the multiple of 0.05 above its maximum."""
    counts = genotypes.map_blocks(
        lambda block, _: block.to_calls().count_missing_per_sample(), variant_indices, threads
    )
    fractions = sum(counts, np.zeros(genotypes.sample_count))[sample_mask] / max(len(variant_indices), 1)
    return float(fractions.sum() / max(len(fractions), 1)), float(
        np.floor(20 * fractions.max(initial=0)) + 1
    ) / 20


def pad_pcs(pcs: Floats) -> Floats:
    """Return `pcs` with at least one column, so that `AncestryRange` tests the dispersion alone."""
    return pcs if pcs.shape[1] else np.zeros((len(pcs), 1))


def _store_pca(model: PCAModel, offsets: Integers, samples: StudySamples) -> AncestryModel:
    loadings, shrinkage = model.loadings * model.scale, model.shrinkage
    if samples.corrects_shrinkage:
        loadings, shrinkage = loadings / shrinkage, np.ones(len(shrinkage))
    return AncestryModel(offsets, model.frequencies, loadings, shrinkage, None, samples.classifier)


def _regress_dosages(
    genotypes: Genotypes,
    variant_indices: Integers,
    centered_pcs: Floats,
    sample_mask: Mask,
    min_cell_count: int,
    threads: int,
) -> tuple[Floats, Floats]:
    """Return each variant's frequency, and the least-squares slopes of its dosage on the PCs.

    A rare variant's slopes are 0, because they would be the PCs of its few carriers.
    """
    design = np.where(sample_mask[:, None], centered_pcs, 0)
    pc_count = design.shape[1]
    used_count = min(pc_count, np.count_nonzero(sample_mask) // _MIN_SAMPLES_PER_PC)
    inverse_gram = np.linalg.pinv(design[:, :used_count].T @ design[:, :used_count], hermitian=True)
    matrix = QuantizedMatrix(design[:, :used_count])

    def regress_block(block: Block, _: slice) -> tuple[Floats, Floats]:
        moments, slopes = block.compute_moments(sample_mask), np.zeros((len(block), pc_count), np.float32)
        if used_count:
            called_sums, missing_sums = block.compute_sums(matrix)
            call_rates = np.maximum(moments.called_count, 1) / np.count_nonzero(sample_mask)
            products = (called_sums + moments.mean[:, None] * missing_sums) / call_rates[:, None]
            slopes[:, :used_count] = products @ inverse_gram
            slopes[
                np.minimum(moments.total, 2 * moments.called_count - moments.total) < 2 * min_cell_count
            ] = 0
        return moments.frequency, slopes

    results: list[tuple[Floats, Floats]] = [(np.zeros(0), np.zeros((0, pc_count), np.float32))]
    results += genotypes.map_blocks(regress_block, variant_indices, threads)
    frequencies, slopes = zip(*results, strict=True)
    return np.concatenate(frequencies), np.concatenate(slopes)


def _fit_normalizer(
    genotypes: Genotypes, fits: Sequence[Weights], samples: StudySamples, threads: int
) -> ScoreNormalizer | None:
    """Fit the last of `fits` on the target set.

    Under cross-validation that fit has seen every target outcome, which inflates its variance there. The
    folds measure the inflation: the variance among their training samples over that among their own.
    """
    values, pcs = compute_covered_scores(genotypes, fits, threads), samples.pcs
    mask = samples.target_mask & np.isfinite(values).all(axis=1) & np.isfinite(pcs).all(axis=1)
    if not mask.any():
        return None
    normalizer = ScoreNormalizer.fit(values[:, -1], pcs, mask)
    if samples.fold_indices is None or len(fits) == 1:
        return normalizer
    held_out_squares = []
    for fold_index, fold_values in enumerate(values.T[:-1]):
        is_held_out = mask & (samples.fold_indices == fold_index)
        fold_normalizer = ScoreNormalizer.fit(fold_values, pcs, mask & ~is_held_out)
        if fold_normalizer.residual_variance:
            held_out_squares.append(fold_normalizer.apply(fold_values, pcs)[is_held_out] ** 2)
    ratio = float(np.concatenate(held_out_squares).mean()) if held_out_squares else 1.0
    return replace(normalizer, residual_variance=normalizer.residual_variance * ratio)


def _to_normalization(
    normalizer: ScoreNormalizer, target_pcs: Floats, independent_variance: float
) -> Normalization:
    """Express `normalizer` in the PCs themselves, without its offset, which is one sample's score."""
    pc_count = target_pcs.shape[1]
    design = normalizer.basis.build_design(np.vstack([np.zeros(pc_count), np.eye(pc_count)]))
    design[1:] -= design[0]
    intercept, log_residual_variance = np.eye(pc_count + 1)[0], np.log(normalizer.residual_variance)
    log_variance = design @ normalizer.variance_coefficients + intercept * log_residual_variance
    bounds = np.array(normalizer.log_variance_range) + log_residual_variance
    # A bound that is a target sample's value is rounded outwards. One from a reference panel must stay exact.
    is_sample_value = (
        np.abs((log_variance[0] + target_pcs @ log_variance[1:])[:, None] - bounds).min(axis=0) < 1e-9
    )
    rounded_bounds = np.array([np.floor(10 * bounds[0]), np.ceil(10 * bounds[1])]) / 10
    return Normalization(
        design @ normalizer.mean_coefficients + intercept * normalizer.offset,
        log_variance,
        np.where(is_sample_value, rounded_bounds, bounds),
        min(independent_variance / normalizer.residual_variance, 2.0),
    )
