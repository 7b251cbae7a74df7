"""Apply a stored model. Every result depends on one sample's genotypes alone, never on the batch."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import ndtr

from prsflow.ancestry.classification import compute_dispersions
from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.domain.genotypes.blocks import Block, Calls
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.genotypes.ploidy import MALE, compute_scores_by_sex, is_y
from prsflow.domain.weights import compute_expected_weights
from prsflow.harmonization.weights import MAX_SPORADIC_MISSING_FRACTION
from prsflow.prediction.assembly import MIN_RANGE_VARIANTS, pad_pcs
from prsflow.prediction.model import StoredModel, StoredScore

LOW_COVERAGE = "coverage is below min_coverage"
FEW_ANCESTRY_VARIANTS = "too few variants to infer ancestry"
UNSEEN_ANCESTRY = "genetic ancestry is far from the model's samples"
CONSTANT_SCORE = "the score does not vary in the model's samples"
_MIN_CALL_RATE_VARIANTS = 100
_MAX_GATHERED_SAMPLES = 8  # For so few, indexing the terms is faster than quantizing them.
_OUTCOME_COLUMNS = ["prediction", "prediction_low", "prediction_high"]
COLUMNS = ["IID", "trait", "score", "raw", "z", "percentile", *_OUTCOME_COLUMNS, "coverage"]
COLUMNS += ["genetic_ancestry", "covariates", "reason"]


@dataclass(frozen=True)
class AlignedGenotypes:
    """For each variant of a model: its index in `genotypes` or -1, and whether its alleles are swapped."""

    genotypes: Genotypes
    variant_indices: Integers
    is_swapped: Mask
    threads: int

    def select_samples(self, sample_mask: Mask) -> AlignedGenotypes:
        if sample_mask.all():
            return self
        return replace(self, genotypes=self.genotypes.select_samples(np.flatnonzero(sample_mask)))

    def _sort_present_rows(self, model_indices: Integers) -> Integers:
        variant_indices = self.variant_indices[model_indices]
        return np.argsort(variant_indices, kind="stable")[np.count_nonzero(variant_indices < 0) :]

    def compute_dispersions(self, model_indices: Integers, frequencies: Floats) -> Floats:
        rows = self._sort_present_rows(model_indices)
        frequencies = np.where(self.is_swapped[model_indices], 1 - frequencies, frequencies)
        variant_indices = self.variant_indices[model_indices[rows]]
        return compute_dispersions(self.genotypes, variant_indices, frequencies[rows], self.threads)

    def sum_terms(self, model_indices: Integers, by_code: Floats, *, rounds_dosages: bool = False) -> Floats:
        """Return [samples, columns] sums of `by_code`, [variants, 4, columns], over the variants present."""
        variant_indices, is_swapped = self.variant_indices[model_indices], self.is_swapped[model_indices]
        rows = self._sort_present_rows(model_indices)
        y_mask = is_y(self.genotypes.variants["chromosome"])[variant_indices[rows]]
        sex = self.genotypes.samples["sex"].to_numpy()

        def sum_block(block: Block, chunk: slice) -> Floats:
            terms, swap_mask = by_code[rows[chunk]].astype(float, copy=False), is_swapped[rows[chunk]]
            terms[swap_mask] = terms[swap_mask][:, [2, 1, 0, 3]]
            block = block.to_calls() if rounds_dosages else block
            if (
                isinstance(block, Calls)
                and block.sample_count <= _MAX_GATHERED_SAMPLES
                and not y_mask[chunk].any()
            ):
                codes = block.to_dense(np.full(len(block), 3.0)).astype(np.intp)
                return terms[np.arange(len(block))[:, None], codes].sum(axis=0)
            return compute_scores_by_sex(block, terms, y_mask[chunk], sex, precise=True)

        sums = self.genotypes.map_blocks(sum_block, variant_indices[rows], self.threads)
        return sum(sums, np.zeros((self.genotypes.sample_count, by_code.shape[2])))


def apply_model(
    model: StoredModel, aligned: AlignedGenotypes, covariates: pd.DataFrame | None
) -> pd.DataFrame:
    """Return a row per sample and score. `covariates` has a row of text per sample."""
    pcs, ancestry_reasons, is_sparse = _project_samples(model, aligned)
    ancestry, sample_count = model.ancestry, aligned.genotypes.sample_count
    corrected_pcs = pcs / ancestry.shrinkage
    labels = ancestry.classifier.predict(corrected_pcs)[0] if ancestry.classifier else None
    if labels is not None:
        labels[ancestry_reasons == FEW_ANCESTRY_VARIANTS] = ""
    tables = []
    for score in model.scores:
        raw, called_fraction, coverage, is_covered = _compute_raw_score(model, score, aligned, pcs, is_sparse)
        reasons = np.where(is_covered, ancestry_reasons, LOW_COVERAGE).astype(object)
        expected_z = z = np.full(sample_count, np.nan)
        if score.normalization:
            expected_z = np.where(reasons == "", score.normalization.compute_z(raw, pcs), np.nan)
            z = expected_z / np.sqrt(
                score.normalization.compute_variance_fraction(called_fraction.clip(1e-9))
            )
        else:
            reasons[:] = CONSTANT_SCORE
        table = pd.DataFrame(
            {
                "IID": aligned.genotypes.samples["IID"],
                "trait": score.trait,
                "score": score.name,
                "raw": np.where(is_covered, raw, np.nan),
                "z": z,
                "percentile": 100 * ndtr(z),
                "coverage": coverage,
                "genetic_ancestry": "" if labels is None else labels,
                "covariates": "",
                "reason": reasons,
            }
        )
        if score.outcome:
            # The outcome regresses on the expected complete score, which is not rescaled.
            outcome_pcs = corrected_pcs if pcs.shape[1] else None
            table = table.assign(**score.outcome.predict(expected_z, outcome_pcs, covariates, labels))
            is_out_of_range = table["covariates"].str.startswith("out of range")
            table.loc[is_out_of_range, "reason"] = "a covariate is " + table["covariates"][is_out_of_range]
        tables.append(table.reindex(columns=COLUMNS))
    return pd.concat(tables).sort_index(kind="stable").reset_index(drop=True)


def _project_samples(model: StoredModel, aligned: AlignedGenotypes) -> tuple[Floats, np.ndarray, Mask]:
    """Return the PCs, the reason why they cannot be used or '', and whether the sample `is_sparse`.

    That means a larger fraction of missing calls than any sample of the study's target set had.
    """
    ancestry = model.ancestry
    indices, frequency = ancestry.variant_indices, ancestry.frequencies[:, None]
    is_present = aligned.variant_indices[indices] >= 0
    deviations, variances = np.arange(3) - 2 * frequency, 2 * frequency * (1 - frequency)
    by_code = np.zeros((len(indices), 4, 1 + ancestry.loadings.shape[1]))
    by_code[:, :3, 0] = 1
    standardized = deviations / np.sqrt(np.where(variances > 0, variances, np.inf))
    by_code[:, :3, 1:] = standardized[:, :, None] * ancestry.loadings[:, None]
    sums = aligned.sum_terms(indices, by_code, rounds_dosages=True)
    called_counts = np.rint(sums[:, 0])
    call_rates = np.maximum(called_counts, 1) / max(np.count_nonzero(is_present), 1)
    is_sparse = (1 - call_rates > model.max_missing_fraction) & (len(indices) >= _MIN_CALL_RATE_VARIANTS)
    # A variant's expected contribution to a PC is proportional to its squared loading.
    squares = ancestry.loadings**2 / np.maximum((ancestry.loadings**2).sum(axis=0), 1e-300)
    called_fractions = np.outer(call_rates, squares[is_present].sum(axis=0))
    if is_sparse.any() and squares.size:
        by_code = np.array([1, 1, 1, 0])[:, None] * squares[:, None]
        called_fractions[is_sparse] = aligned.select_samples(is_sparse).sum_terms(indices, by_code)
    pcs = sums[:, 1:] / np.maximum(called_fractions, 1e-9)
    reasons = np.full(len(pcs), "", object)
    has_variants = called_counts >= min(MIN_RANGE_VARIANTS, len(indices) / 2)
    if ancestry.ancestry_range:
        dispersions = aligned.compute_dispersions(indices, ancestry.frequencies)
        reasons[has_variants & ~ancestry.ancestry_range.contains(pad_pcs(pcs), dispersions)] = UNSEEN_ANCESTRY
    if pcs.shape[1]:
        reasons[~has_variants] = FEW_ANCESTRY_VARIANTS
        pcs[~has_variants] = model.pc_means
    return pcs, reasons, is_sparse


def _compute_raw_score(
    model: StoredModel, score: StoredScore, aligned: AlignedGenotypes, pcs: Floats, is_sparse: Mask
) -> tuple[Floats, Floats, Floats, Mask]:
    """Return the raw score, its observed fraction of variance, its coverage, and whether that suffices.

    A variant that the genotypes lack contributes its expectation given the sample's PCs. Sporadic missing
    calls are filled as in the study, whose normalisation includes their effect. Where `is_sparse`, they
    are treated as absent variants.
    """
    indices, effects = score.variant_indices, score.effects
    frequency = model.variants["frequency"].to_numpy()[indices]
    squares = (np.diff(score.by_code[:, :3]) ** 2).sum(axis=1)
    by_code = np.zeros((len(indices), 4, 3))
    by_code[:, :, 0] = score.by_code
    by_code[:, 3, 1], by_code[:, 3, 2] = 1 / max(len(indices), 1), squares / (squares.sum() or 1)
    sums = aligned.sum_terms(indices, by_code)
    is_absent = aligned.variant_indices[indices] < 0
    present_fractions = 1 - by_code[is_absent, 3, 1:].sum(axis=0)
    coverage = (present_fractions - sums[:, 1:]).min(axis=1).clip(0, 1).round(9)
    # As in a study, a few missing calls exclude no sample, even if their weights are large.
    is_sporadic = sums[:, 1] <= MAX_SPORADIC_MISSING_FRACTION * present_fractions[0] + 1e-5
    is_covered = np.where(is_sporadic, present_fractions.min(), coverage) >= score.min_coverage - 1e-5
    variances = 2 * frequency * (1 - frequency) * effects**2
    variances /= variances.sum() or 1
    expected_terms = compute_expected_weights(score.by_code[:, :3], frequency)
    centered_pcs = pcs - model.pc_means
    # The study filled a fraction of all calls without regard to ancestry, and its normalisation expects that.
    raw, y_mask = score.offset + sums[:, 0], is_y(model.variants["chromosome"])[indices]
    is_male = aligned.genotypes.samples["sex"].to_numpy() == MALE
    for mask, has_copies in ((is_absent & ~y_mask, True), (is_absent & y_mask, is_male)):
        absent_slopes = (1 - model.missing_fraction) * effects[mask] @ model.dosage_slopes[indices[mask]]
        raw += (expected_terms[mask].sum() + centered_pcs @ absent_slopes) * has_copies
    called_fraction = np.full(len(raw), 1 - variances[is_absent].sum())
    if is_sparse.any():
        by_code = np.zeros((len(indices), 4, 2 + pcs.shape[1]), np.float32)
        by_code[:, 3, 0], by_code[:, 3, 1] = variances, expected_terms - score.by_code[:, 3]
        by_code[:, 3, 2:] = effects[:, None] * model.dosage_slopes[indices]
        sums = aligned.select_samples(is_sparse).sum_terms(indices, by_code)
        called_fraction[is_sparse] -= sums[:, 0]
        slopes = sums[:, 2:] - model.missing_fraction * by_code[~is_absent, 3, 2:].sum(axis=0, dtype=float)
        raw[is_sparse] += sums[:, 1] + (centered_pcs[is_sparse] * slopes).sum(axis=1)
    return raw, called_fraction, coverage, is_covered & (called_fraction > 1e-9)
