"""Estimate the probability that a summary statistic is an error, from its neighbours in LD.

As in DENTIST (Chen et al. 2021, Nat Commun 12:7117), a z is compared with its prediction from the others. A
causal variant also exceeds that prediction, but its neighbours share its effect. How often each cause occurs
is learned from the whole file, which decides the variants whose neighbours say little.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats
from prsflow.core.parallel import limit_blas_threads, map_ordered
from prsflow.ld.matrix import LDMatrix
from prsflow.ld.outlier_kernels import EVIDENCE_COLUMNS, compute_evidence

CORE_SIZE, FLANK_SIZE = 80, 24
EFFECT_VARIANCES = np.array([0, 2, 8, 32, 128, 512, 2_048.0])
ERROR_VARIANCES = np.array([1.5, 9, 36, 200, 2_000.0])
NEIGHBOR_ODDS, NEIGHBOR_VARIANCE = 0.02, 64.0
INITIAL_ERROR_RATE, MAX_RARE_ERROR_RATE = 2e-4, 1e-3
MIN_CHI_SQUARE = 7.0  # A smaller discordance is not examined, as such an error changes little.
MIN_REMOVED_PROBABILITY = 0.8
MAX_FITTED_VARIANTS, EM_ITERATIONS = 50_000, 60
MAX_UNREMARKABLE_CHI_SQUARE, MAX_UNREMARKABLE_VARIANTS = 4.0, 5_000


@dataclass(frozen=True)
class _ErrorModel:
    """The proportions of `EFFECT_VARIANCES`, and of the states: right, flipped, and `ERROR_VARIANCES`."""

    effects: Floats
    states: Floats

    @classmethod
    def from_error_rate(cls, error_rate: float) -> Self:
        effects = np.r_[1, 0.02 / EFFECT_VARIANCES[1:]]
        errors = np.full(1 + len(ERROR_VARIANCES), error_rate / (1 + len(ERROR_VARIANCES)))
        return cls(effects / effects.sum(), np.r_[1 - error_rate, errors])

    def compute_error_probabilities(self, evidence: Floats) -> Floats:
        probabilities, is_discordant = (
            np.zeros(len(evidence)),
            _compute_chi_squares(evidence) > MIN_CHI_SQUARE,
        )
        by_state = (_compute_likelihoods(evidence[is_discordant]) * self.effects).sum(axis=2) * self.states
        probabilities[is_discordant] = 1 - by_state[:, 0] / by_state.sum(axis=1)
        return probabilities

    def refit(self, evidence: Floats) -> Self:
        """Run EM with the present proportions as a weak prior. Unremarkable variants are subsampled."""
        is_unremarkable = (
            np.maximum(_compute_chi_squares(evidence), evidence[:, 0] ** 2) < MAX_UNREMARKABLE_CHI_SQUARE
        )
        step = 1 + len(evidence) // MAX_UNREMARKABLE_VARIANTS
        keep_mask = ~is_unremarkable | (np.arange(len(evidence)) % step == 0)
        weights, likelihoods = (
            np.where(is_unremarkable, step, 1)[keep_mask],
            _compute_likelihoods(evidence[keep_mask]),
        )
        flattened, effects, states = likelihoods.reshape(len(weights), -1), self.effects, self.states
        for _ in range(EM_ITERATIONS):
            joint = np.outer(states, effects)
            counts = joint * ((weights / (flattened @ joint.ravel())) @ flattened).reshape(joint.shape)
            counts += 1_000 * np.outer(self.states, self.effects)
            effects, states = counts.sum(axis=0) / counts.sum(), counts.sum(axis=1) / counts.sum()
        return type(self)(effects, states)


def _compute_chi_squares(evidence: Floats) -> Floats:
    """Return the squared difference of each z from its prediction, in standard errors."""
    return evidence[:, 1] ** 2 / evidence[:, 2]


def _compute_likelihoods(evidence: Floats) -> Floats:
    """Return [variants, states, effect variances] densities of z given its neighbours, up to a factor.

    `compute_evidence` describes the columns of `evidence`.
    """
    z, residual, precision = evidence.T[:3, :, None]
    scores, derivatives, informations = np.split(evidence.T[3:, :, None], [2, 4])

    def compute_log_factor(score: Floats, information: Floats, variances: Floats | float) -> Floats:
        scaled = 1 + variances * information.clip(0)
        return (score**2 * variances / scaled - np.log(scaled)) / 2

    def integrate_effects(scores: Floats, informations: Floats) -> Floats:
        information, shared, neighbor_information = informations
        slope = shared / (neighbor_information.clip(0) + 1 / NEIGHBOR_VARIANCE)
        with_neighbor = compute_log_factor(
            scores[1], neighbor_information, NEIGHBOR_VARIANCE
        ) + compute_log_factor(scores[0] - slope * scores[1], information - slope * shared, EFFECT_VARIANCES)
        alone = compute_log_factor(scores[0], information, EFFECT_VARIANCES)
        return np.logaddexp(alone, np.log(NEIGHBOR_ODDS) + with_neighbor)

    by_state = [
        (np.log(precision) - (residual + change * precision) ** 2 / precision) / 2
        + integrate_effects(scores + change * derivatives, informations)
        for change in (0, -2 * z)
    ]
    neighbors_only = integrate_effects(
        scores - derivatives * residual / precision,
        informations - derivatives[[0, 0, 1]] * derivatives[[0, 1, 1]] / precision,
    )
    by_state += [neighbors_only - (np.log(variance) + z**2 / variance) / 2 for variance in ERROR_VARIANCES]
    logs = np.stack(by_state, axis=1)
    return np.exp(np.maximum(logs - logs.max(axis=(1, 2), keepdims=True), -200))


class _Chromosome:
    """The `evidence` on each of `table_rows`, the rows of the statistics that are in a chromosome's band."""

    def __init__(self, ld: LDMatrix, chromosome_index: int, index: pd.Index, z: Floats) -> None:
        chromosome = ld.read_chromosome(chromosome_index)
        table_rows = index.get_indexer(chromosome.variant_indices[chromosome.band_indices])
        self._band, self._ld_sample_count = chromosome.band, ld.sample_count
        self._band_rows = np.flatnonzero((table_rows >= 0) & np.isfinite(z[table_rows]))
        self.table_rows = table_rows[self._band_rows]
        self._z, self.evidence = z[self.table_rows], np.empty((len(self.table_rows), EVIDENCE_COLUMNS))
        for start in range(0, len(self._z), CORE_SIZE):
            self._scan_window(start, None)

    def remove_errors(self, model: _ErrorModel) -> None:
        """Scan again the windows that have an error, which also distorts the evidence on its neighbours."""
        offsets = np.flatnonzero(model.compute_error_probabilities(self.evidence) > 0.5)
        neighbors = np.add.outer(offsets, [-FLANK_SIZE, 0, FLANK_SIZE]).clip(0, len(self._z) - 1)
        for start in np.unique(neighbors // CORE_SIZE * CORE_SIZE).tolist():
            self._scan_window(start, model)

    def _scan_window(self, start: int, model: _ErrorModel | None) -> None:
        """Store the evidence on the window's core, removing its most discordant error until none is left."""
        offsets = np.arange(max(start - FLANK_SIZE, 0), min(start + CORE_SIZE + FLANK_SIZE, len(self._z)))
        band = self._band.values, self._band.offsets, self._band.first_columns
        while len(offsets):
            evidence = compute_evidence(
                *band, self._band_rows[offsets], self._z[offsets], self._ld_sample_count
            )
            is_core = (offsets >= start) & (offsets < start + CORE_SIZE)
            self.evidence[offsets[is_core]] = evidence[is_core]
            if model is None or not (is_error := model.compute_error_probabilities(evidence) > 0.5).any():
                return
            offsets = np.delete(offsets, (is_error * _compute_chi_squares(evidence)).argmax())


def estimate_error_probabilities(statistics: pd.DataFrame, ld: LDMatrix, threads: int) -> Floats:
    """Return a probability per row of `statistics`. It is 1 for a variant that should be excluded."""
    index, z = pd.Index(statistics["variant_index"]), statistics["z"].to_numpy(float)
    assert index.is_unique  # Also builds the index's hash table before the threads use it.
    scan = partial(_Chromosome, ld, index=index, z=z)
    chromosomes = list(map_ordered(scan, range(len(ld) if len(z) else 0), threads))
    model = initial = _ErrorModel.from_error_rate(INITIAL_ERROR_RATE)
    probabilities = np.zeros(len(statistics))
    if not (variant_count := sum(len(chromosome.table_rows) for chromosome in chromosomes)):
        return probabilities
    step = 1 + variant_count // MAX_FITTED_VARIANTS
    for _ in range(2):
        list(map_ordered(partial(_Chromosome.remove_errors, model=model), chromosomes, threads))
        with limit_blas_threads():
            model = initial.refit(np.concatenate([chromosome.evidence[::step] for chromosome in chromosomes]))
        if 1 - model.states[0] <= MAX_RARE_ERROR_RATE:
            break
    for chromosome in chromosomes:
        probabilities[chromosome.table_rows] = model.compute_error_probabilities(chromosome.evidence)
    return np.where(probabilities >= MIN_REMOVED_PROBABILITY, 1, probabilities)
