"""The predicates that select which variants of a BGEN or VCF file are transcoded."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.domain.genome import Genome

VariantFilter = Callable[[pd.DataFrame, Genome], Mask]
"""Maps a file's complete variant table, and its genome, to the mask of variants to transcode."""
SiteReader = Callable[[], pd.DataFrame]
"""Returns the scored sites: id, chromosome, position (0 if absent), effect_allele, other_allele (or '')."""
Prefilter = Callable[[pa.Array, Floats, pa.Array], Mask]
"""Maps some records' CHROM, POS and ID to the mask of those that a `VariantFilter` is likely to select."""


@dataclass(frozen=True)
class KeyedFilter:
    """A `VariantFilter` whose loci and IDs are known before the genotype file is read.

    `create_prefilter` affects only speed: `select` decides. `read_loci` returns the human chromosome codes
    and the positions that `select` looks up, or None if they may be in another build than the genotypes.
    """

    select: VariantFilter
    create_prefilter: Callable[[], Prefilter]
    read_loci: Callable[[], tuple[Integers, Integers] | None]

    def __call__(self, variants: pd.DataFrame, genome: Genome) -> Mask:
        return self.select(variants, genome)
