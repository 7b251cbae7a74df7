"""Compute every score in one pass over the variants that any of them uses."""

from collections.abc import Callable, Sequence

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.domain.genotypes.blocks import Block
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.genotypes.intrinsics import LANES
from prsflow.domain.genotypes.ploidy import compute_scores_by_sex, is_y
from prsflow.domain.weights import Weights, compute_expected_weights

TermsCallback = Callable[[Block, Integers, Floats, Floats], None]
"""Receives a block and its variant indices, and may overwrite its weights by dosage and its frequencies."""


def compute_scores(genotypes: Genotypes, weights: Sequence[Weights], threads: int) -> Floats:
    """Return [samples, scores]: the raw sums of weight times dosage, plus each score's offset.

    With more than 8 scores, the weights have single precision. Y contributes nothing to a female.
    """
    sums = sum_weights(genotypes, weights, threads)
    return sums + [score_weights.offset for score_weights in weights]


def sum_weights(
    genotypes: Genotypes,
    weights: Sequence[Weights],
    threads: int,
    complete_terms: TermsCallback | None = None,
) -> Floats:
    """As `compute_scores`, without the offsets. `complete_terms` is called before each block is scored."""
    used_mask = np.zeros(genotypes.variant_count, bool)
    for score_weights in weights:
        used_mask[score_weights.variant_indices] = True
    variant_indices = np.flatnonzero(used_mask)
    y_mask, sex = is_y(genotypes.variants["chromosome"])[used_mask], genotypes.samples["sex"].to_numpy()

    def score_block(block: Block, chunk: slice) -> tuple[Integers, Floats]:
        by_dosage, frequency = _gather_weights(weights, variant_indices[chunk])
        if complete_terms:
            complete_terms(block, variant_indices[chunk], by_dosage, frequency)
        columns = np.flatnonzero(by_dosage.any(axis=(0, 1)))  # A small score is absent from most blocks.
        if not len(columns):
            return columns, np.zeros((block.sample_count, 0))
        by_dosage, frequency = by_dosage.take(columns, axis=2), frequency.take(columns, axis=1)
        if np.isnan(frequency).any():
            frequency = np.where(np.isnan(frequency), block.compute_moments().frequency[:, None], frequency)
        missing_weights = compute_expected_weights(by_dosage, frequency)
        by_code = np.concatenate([by_dosage, missing_weights[:, None]], axis=1)
        return columns, compute_scores_by_sex(
            block, by_code, y_mask[chunk], sex, _can_use_float64(len(weights))
        )

    total = np.zeros((genotypes.sample_count, len(weights)))
    for columns, scores in genotypes.map_blocks(score_block, variant_indices, threads):
        total[:, columns if len(columns) < len(weights) else slice(None)] += scores
    return total


def compute_covered_scores(genotypes: Genotypes, weights: Sequence[Weights], threads: int) -> Floats:
    """As `compute_scores`, with NaN for each score's `uncovered_samples`."""
    return mask_uncovered_samples(compute_scores(genotypes, weights, threads), weights)


def mask_uncovered_samples(scores: Floats, weights: Sequence[Weights]) -> Floats:
    """Overwrite `scores` with NaN for each score's `uncovered_samples`, and return it."""
    for column, score_weights in enumerate(weights):
        scores[score_weights.uncovered_samples, column] = np.nan
    return scores


def multiply_genotypes(
    genotypes: Genotypes, variant_indices: Integers, effects: Floats, frequency: Floats, threads: int
) -> Floats:
    """Return G `effects` for G of [samples, variants]. A missing call counts as twice its `frequency`."""

    def score_block(block: Block, chunk: slice) -> Floats:
        counts = np.tile([0.0, 1.0, 2.0, 0.0], (len(block), 1))
        counts[:, 3] = 2 * frequency[chunk]
        by_code = counts[:, :, None] * effects[chunk, None, :]
        return block.compute_scores(by_code, precise=_can_use_float64(effects.shape[1]))

    total = np.zeros((genotypes.sample_count, effects.shape[1]))
    for scores in genotypes.map_blocks(score_block, variant_indices, threads):
        total += scores
    return total


def _can_use_float64(score_count: int) -> bool:
    """Return True if `2 * score_count <= LANES`, so one pass suffices."""
    return 2 * score_count <= LANES


def _gather_weights(weights: Sequence[Weights], variant_indices: Integers) -> tuple[Floats, Floats]:
    """Return every score's weights and frequencies at `variant_indices`, with zeros where it has none."""
    by_dosage = np.zeros((len(variant_indices), 3, len(weights)))
    frequency = np.zeros((len(variant_indices), len(weights)))
    for column, score in enumerate(weights):
        span = slice(*np.searchsorted(score.variant_indices, [variant_indices[0], variant_indices[-1] + 1]))
        offsets = np.searchsorted(variant_indices, score.variant_indices[span])
        by_dosage[offsets, :, column] = score.by_dosage[span]
        frequency[offsets, column] = score.frequency[span]
    return by_dosage, frequency
