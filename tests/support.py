"""Genotypes in memory, for tests."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from prsflow.domain.genome import HUMAN
from prsflow.domain.genotypes.blocks import Block, Calls, Dosages
from prsflow.domain.genotypes.dataset import Genotypes


@dataclass(frozen=True)
class BlockReader:
    block: Block

    @property
    def has_dosages(self):
        return isinstance(self.block, Dosages)

    def read(self, variant_indices):
        return self.block.take(variant_indices)


def create_genotypes(counts, chromosome=None, position=None, genome=HUMAN):
    """Wrap [variants, samples] allele counts. NaN is missing; any non-integer count yields dosages."""
    counts = np.asarray(counts, dtype=float)
    is_integer = np.array_equal(counts, np.rint(counts), equal_nan=True)
    ids = [f"person{index}" for index in range(counts.shape[1])]
    variants = pd.DataFrame(
        {
            "chromosome": "1" if chromosome is None else np.asarray(chromosome).astype(str).tolist(),
            "position": 1000 * np.arange(1, len(counts) + 1) if position is None else position,
            "id": [f"rs{index + 1}" for index in range(len(counts))],
            "effect_allele": "A",
            "other_allele": "G",
            "info": np.nan,
            "allele_index": 1,
        }
    )
    block = Calls.from_counts(counts) if is_integer else Dosages.from_floats(counts)
    return Genotypes(pd.DataFrame({"FID": ids, "IID": ids, "sex": 0}), variants, BlockReader(block), genome)
