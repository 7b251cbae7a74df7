"""Multiallelic sites, whichever allele each of their records counts. A .bim file may count REF."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from prsflow.core.arrays import Integers, Mask
from prsflow.domain.weights import find_multiallelic_sites

_MIN_CONVENTION_FRACTION = 0.99
_ALLELE_COLUMNS = ["effect_allele", "other_allele"]


class Sites(NamedTuple):
    """`first_indices` maps each variant at a multiallelic site to the site's first variant, by index.

    `counts_reference` has an entry per variant: True if it is at such a site, and its counted allele is REF.
    """

    first_indices: pd.Series
    counts_reference: Mask


def find_sites(variants: pd.DataFrame) -> Sites:
    """As `find_multiallelic_sites`, after inferring which allele of each split record is REF."""
    indices = _find_reversed_records(variants)
    is_reversed = np.zeros(len(variants), bool)
    is_reversed[indices] = True
    if len(indices):
        counted, other = (variants[name] for name in _ALLELE_COLUMNS)
        variants = variants.assign(
            effect_allele=counted.mask(is_reversed, other), other_allele=other.mask(is_reversed, counted)
        )
    first_indices = find_multiallelic_sites(variants)
    is_reversed[indices[~np.isin(indices, first_indices.index)]] = False
    return Sites(first_indices, is_reversed)


def _find_reversed_records(variants: pd.DataFrame) -> Integers:
    """Return the variants that share their position with an adjacent one, and count REF.

    REF is the one allele that all SNPs at a position have. The indels AT/A and ATT/A may be two insertions
    with one REF or two deletions with one ALT, so indels follow the SNPs if those all count REF. A shared
    allele of several bases is REF too, unless the SNPs never count REF: normalised indels share no such ALT.
    """
    positions = variants["position"].to_numpy()
    follows = (np.diff(positions, prepend=0) == 0) & (positions > 0)
    indices = np.flatnonzero(follows | np.roll(follows, -1))
    rows = variants.iloc[indices][["chromosome", *_ALLELE_COLUMNS]].set_axis(indices)
    rows = rows.assign(run=np.cumsum(~follows[indices]))[(rows[_ALLELE_COLUMNS] != "0").all(axis=1)]
    if rows.empty:
        return indices[:0]
    lengths = rows["effect_allele"].str.len().to_numpy()
    is_indel = lengths != rows["other_allele"].str.len().to_numpy()
    keys = [rows["run"], rows["chromosome"], np.where(is_indel, 0, lengths)]
    groups = rows.groupby(keys, observed=True).ngroup().to_numpy()
    # Count the records of its group that have each allele: the counted alleles, then the other alleles.
    allele_codes, alleles = pd.factorize(pd.concat([rows[name] for name in _ALLELE_COLUMNS]))
    _, inverse, counts = np.unique(
        np.tile(groups, 2) * len(alleles) + allele_codes, return_inverse=True, return_counts=True
    )
    shares_counted, shares_other = counts[inverse].reshape(2, -1) == np.bincount(groups)[groups]
    is_reversed = shares_counted & ~shares_other
    snp_evidence = is_reversed[~is_indel & (shares_counted != shares_other)]
    if len(snp_evidence) and snp_evidence.mean() > _MIN_CONVENTION_FRACTION:
        return rows.index.to_numpy()[is_reversed | is_indel]
    may_count_reference = snp_evidence.any() or not len(snp_evidence)
    is_always_counted = np.bincount(groups, ~is_reversed)[groups] == 0
    is_reversed &= ~is_indel | (may_count_reference & is_always_counted & (lengths > 1))
    return rows.index.to_numpy()[is_reversed]
