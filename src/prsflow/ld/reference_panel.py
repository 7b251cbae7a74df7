"""Harmonise an LD reference panel with a cohort's variants."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from prsflow.core.arrays import Integers, Mask
from prsflow.core.errors import InputError
from prsflow.domain.genome import Genome
from prsflow.domain.genotypes.blocks import Block
from prsflow.domain.genotypes.dataset import Genotypes, Reader
from prsflow.harmonization.candidates import SAME_ORDER, SAME_STRAND, MatchStatus, SearchResult, search_batch
from prsflow.harmonization.keys import get_variant_index, iter_chunks
from prsflow.harmonization.matching import (
    MomentsReader,
    deduplicate_matches,
    read_frequencies,
    resolve_palindromic_strands,
    resolve_with_liftover,
)
from prsflow.io.external import ExternalFile
from prsflow.io.tables.cells import to_string_array
from prsflow.io.tables.dialect import TableDialect

ROLES = ("id", "chromosome", "position", "effect_allele", "other_allele")
MIN_OVERLAP_FRACTION = 0.02  # Above the chance overlap of two builds, and below an array's with HapMap3.


def match_reference_panel(
    path: Path,
    panel_variants: pd.DataFrame,
    read_panel_moments: MomentsReader,
    variants: pd.DataFrame,
    read_moments: MomentsReader,
    *,
    genome: Genome,
    chains: Sequence[str] = (),
) -> tuple[Integers, Integers, Mask]:
    """Return the ascending cohort indices of the common variants, their panel indices, and a swap mask.

    The mask is True where the panel counts the cohort's other allele. `path` is used only in messages.
    """
    dialect = TableDialect(ROLES, separator="\t", preamble=(), header_offset=0, body_offset=0)
    file = ExternalFile(path, dialect, "a reference panel", {role: role for role in ROLES})
    index = get_variant_index(variants, genome)

    def search_chunk(candidate: ExternalFile, rows: slice) -> SearchResult:
        chunk = panel_variants.iloc[rows]
        batch = {role: to_string_array(chunk[role]) for role in ROLES}
        status = np.full(len(chunk), MatchStatus.MATCHED, np.uint8)
        weights = np.ones(len(chunk), np.float32)
        return search_batch(candidate, batch, index, status=status, coverage_weights=weights, values={})

    def search_panel(candidate: ExternalFile) -> Iterator[SearchResult]:
        return (search_chunk(candidate, rows) for rows in iter_chunks(len(panel_variants)))

    matches = resolve_with_liftover(file, search_panel, None, chains, len(variants))
    if not matches.has_flags(SAME_STRAND).all():
        matches.values["frequency"], _ = read_frequencies(
            read_panel_moments, matches.active_rows.astype(np.int64)
        )
        resolve_palindromic_strands(matches, read_moments)
    deduplicate_matches(matches, matches.has_flags(SAME_ORDER)[:, None].astype(float))
    max_count = min(len(panel_variants), len(variants))
    if matches.matched_count < max(MIN_OVERLAP_FRACTION * max_count, 1):
        cause = f"differ: {matches.build_mismatch.render()}" if matches.build_mismatch else "may differ"
        raise InputError(
            f"{path}: only {matches.matched_count:,} of {max_count:,} variants are also in the genotypes. "
            f"The genome builds {cause}. Set `chains`, or use a panel in the genotypes' build."
        )
    return matches.variant_indices, matches.active_rows.astype(np.int64), ~matches.has_flags(SAME_ORDER)


@dataclass(frozen=True)
class _AlignedPanelReader:
    """The cohort's variant `cohort_indices[i]` is the panel's `panel_indices[i]`, flipped if swapped."""

    reader: Reader
    cohort_indices: Integers
    panel_indices: Integers
    swapped_mask: Mask

    @property
    def has_dosages(self) -> bool:
        return self.reader.has_dosages

    def read(self, variant_indices: Integers) -> Block:
        matches = np.searchsorted(self.cohort_indices, variant_indices)
        sorted_indices, order = np.unique(self.panel_indices[matches], return_inverse=True)
        return self.reader.read(sorted_indices).take(order).flip_alleles(self.swapped_mask[matches])


def align_reference_panel(
    panel: Genotypes,
    genotypes: Genotypes,
    variant_indices: Integers,
    sample_mask: Mask,
    threads: int,
    chains: Sequence[str] = (),
    setting: str = "ld_reference",
) -> tuple[Genotypes, Integers]:
    """Return the panel's samples with the variant table of `genotypes`, and the `variant_indices` it has.

    Only those variants may be read from the result. Allele frequencies in the cohort's `sample_mask` resolve
    the strand of palindromic variants.
    """
    cohort_indices, panel_indices, swapped_mask = match_reference_panel(
        Path(setting),
        panel.variants,
        partial(panel.compute_moments, threads=threads),
        genotypes.variants,
        partial(genotypes.compute_moments, sample_mask=sample_mask, threads=threads),
        genome=genotypes.genome,
        chains=chains,
    )
    common_indices = variant_indices[np.isin(variant_indices, cohort_indices)]
    if not len(common_indices):
        raise InputError(
            f"`{setting}` has none of the {len(variant_indices):,} variants on which weights are fitted. "
            "Use another reference panel, or remove the setting."
        )
    reader = _AlignedPanelReader(panel.reader, cohort_indices, panel_indices, swapped_mask)
    return replace(genotypes, samples=panel.samples, reader=reader), common_indices
