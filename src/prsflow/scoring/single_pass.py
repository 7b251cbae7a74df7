"""Compute scores in the pass over the genotypes that counts their calls.

The final weights depend on those counts. The pass therefore applies provisional weights, completed block by
block, and its sums are used only if the final weights turn out to be the same.
"""

from collections.abc import Sequence

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.domain.genotypes.blocks import Block
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.weights import Weights
from prsflow.harmonization.calls import CallCounter
from prsflow.scoring.scores import mask_uncovered_samples, sum_weights


class SinglePassScorer:
    """Pass `read_genotypes` to `harmonize_weights`, and append to `weights` each result as it is yielded."""

    def __init__(self, genotypes: Genotypes, threads: int) -> None:
        self.weights: list[Weights] = []
        self._genotypes, self._threads = genotypes, threads
        self._applied_weights: list[Weights] = []
        self._sums: Floats | None = None

    def read_genotypes(self, counter: CallCounter, provisional_weights: Sequence[Weights]) -> None:
        """Fill `counter`, and sum both `weights` and `provisional_weights`."""
        columns = slice(len(self.weights), None)

        def complete_terms(block: Block, indices: Integers, by_dosage: Floats, frequency: Floats) -> None:
            rows, offsets = counter.count_block(block, indices)
            by_dosage[rows[counter.is_uncalled[offsets]], :, columns] = 0
            declared = frequency[rows, columns]
            frequency[rows, columns] = np.where(
                np.isnan(declared), counter.frequency[offsets, None], declared
            )

        all_weights = [*self.weights, *provisional_weights]
        self._sums = sum_weights(self._genotypes, all_weights, self._threads, complete_terms)
        self._applied_weights = self.weights.copy()
        for weights in map(counter.fill_frequencies, provisional_weights):
            is_called = ~counter.is_uncalled[counter.get_offsets(weights.variant_indices)]
            rows = slice(None) if is_called.all() else is_called
            self._applied_weights.append(
                Weights(weights.variant_indices[rows], weights.by_dosage[rows], weights.frequency[rows])
            )

    def compute_scores(self) -> Floats:
        """Return `compute_covered_scores` of `weights`."""
        sums = self._sums
        if sums is None or not all(map(_has_same_terms, self.weights, self._applied_weights, strict=True)):
            sums = sum_weights(self._genotypes, self.weights, self._threads)
        return mask_uncovered_samples(sums + [weights.offset for weights in self.weights], self.weights)


def _has_same_terms(first: Weights, second: Weights) -> bool:
    return (
        np.array_equal(first.variant_indices, second.variant_indices)
        and np.array_equal(first.by_dosage, second.by_dosage)
        and np.array_equal(first.frequency, second.frequency, equal_nan=True)
    )
