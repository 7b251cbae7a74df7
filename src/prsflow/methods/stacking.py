"""Combine candidate scores into one set of weights by a non-negative lasso on the tuning set."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats
from prsflow.domain.results import ResultTables
from prsflow.domain.weights import Weights
from prsflow.methods.base import Candidate
from prsflow.methods.tuning import TuningScore

MAX_ANCHOR_Z = 3.0


def stack_candidates(
    candidates: Sequence[Candidate], scores: Sequence[TuningScore], sample_count: float
) -> tuple[Weights, ResultTables]:
    """Fit a coefficient per candidate, refit those that are non-zero, and sum their weights.

    The anchor is the best candidate, with priority for those that serve several ancestries, and then for
    those that predict their own accuracy. `sample_count` is the effective size of the tuning data.
    """
    ranks = [
        (score.sd > 0, bool(candidate.replaced_gwas), candidate.expected_r2 is not None, score.correlation)
        for candidate, score in zip(candidates, scores, strict=True)
    ]
    anchor = ranks.index(max(ranks))
    penalties = np.array([candidate.penalty for candidate in candidates])
    coefficients = fit_coefficients(
        scores, penalties, anchor, candidates[anchor].expected_r2 or 0.0, sample_count
    )
    terms = [
        _refit_candidate(candidates[index], scores[index], coefficients[index])
        for index in np.flatnonzero(coefficients).tolist()
    ]
    table = {
        "candidate": [candidate.name for candidate in candidates],
        "coefficient": coefficients,
        "tuning_r2": [score.r2 for score in scores],
    }
    return combine_weights(terms), ResultTables(ensemble=pd.DataFrame(table))


def fit_coefficients(
    scores: Sequence[TuningScore], penalties: Floats, anchor: int, expected_r2: float, sample_count: float
) -> Floats:
    """Return coefficients per SD for a trait with SD 1: a non-negative lasso with the anchor unpenalised.

    A penalty is in standard errors of what a candidate adds to the anchor. The anchor's correlation is raised
    to the one that its model expects, up to MAX_ANCHOR_Z standard errors, so that a tuning set too small to
    distinguish the candidates returns the anchor and not noise.
    """
    values = np.array([score.values for score in scores])
    standard_error = 1 / np.sqrt(sample_count)
    gram = values @ values.T / values.shape[1]
    correlations = np.array([score.correlation for score in scores])
    anchor_correlation = min(np.sqrt(max(expected_r2, 0)), MAX_ANCHOR_Z * standard_error)
    correlations += gram[anchor] * max(anchor_correlation - correlations[anchor], 0)
    correlations -= penalties * standard_error * np.sqrt(np.maximum(1 - gram[anchor] ** 2, 0))
    coefficients = solve_non_negative(gram, correlations)
    if not coefficients.any():
        coefficients[anchor] = standard_error
    return coefficients


def solve_non_negative(gram: Floats, linear_term: Floats) -> Floats:
    """Minimise x' gram x / 2 - linear_term' x over x >= 0, by coordinate descent."""
    solution = np.zeros(len(linear_term))
    for _ in range(500):
        previous = solution.copy()
        for index in np.flatnonzero(gram.diagonal()):
            solution[index] = max(0, solution[index] + linear_term[index] - gram[index] @ solution)
        if np.abs(solution - previous).max() < 1e-7:
            break
    return solution


def _refit_candidate(candidate: Candidate, score: TuningScore, coefficient: float) -> tuple[float, Weights]:
    """Return the factor of the refitted weights, and those weights.

    Their SD is extrapolated from the candidate's: in the training samples, overfitting would inflate it.
    """
    weights = candidate.refit()
    sd = score.sd * _compute_sd_without_ld(weights) / _compute_sd_without_ld(candidate.weights)
    return coefficient / (sd or 1.0), weights


def _compute_sd_without_ld(weights: Weights) -> float:
    """Return the SD that a score would have if its variants were independent; 1 for an empty score."""
    heterozygosity = 2 * weights.frequency * (1 - weights.frequency)
    effects = weights.by_dosage[:, 1] - weights.by_dosage[:, 0]
    return float(np.sqrt(np.nansum(heterozygosity * np.square(effects)))) or 1.0


def combine_weights(terms: Sequence[tuple[float, Weights]]) -> Weights:
    """Return the weights whose score is the sum of each term's factor times its score, up to a constant."""
    all_indices = np.sort(np.concatenate([weights.variant_indices for _, weights in terms]))
    variant_indices = all_indices[np.diff(all_indices, prepend=-1) > 0]
    by_dosage, frequency = np.zeros((len(variant_indices), 3)), np.full(len(variant_indices), np.nan)
    for factor, weights in terms:
        offsets = np.searchsorted(variant_indices, weights.variant_indices)
        by_dosage[offsets] += factor * (weights.by_dosage - weights.by_dosage[:, :1])
        frequency[offsets] = np.where(np.isnan(frequency[offsets]), weights.frequency, frequency[offsets])
    return Weights(variant_indices, by_dosage, frequency)
