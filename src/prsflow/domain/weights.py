"""Score weights that are harmonised with a cohort's variants."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers, Mask


@dataclass(frozen=True)
class Weights:
    """Each variant's contribution to a score.

    `variant_indices` ascend without duplicates. `by_dosage` is [variants, 3]: the contribution of 0, 1 and 2
    copies of the genotype file's counted allele. That covers a weight on the other allele, and dominant and
    recessive weights. `frequency`, of the counted allele, imputes missing calls; NaN means the cohort's.
    `offset` is added to every sample's score: the expected contribution of variants that the genotypes lack.
    `uncovered_samples` indexes the samples with too few calls to be given this score.
    """

    variant_indices: Integers
    by_dosage: Floats
    frequency: Floats
    offset: float = 0.0
    uncovered_samples: Integers = field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def from_effects(cls, variant_indices: Integers, effects: Floats, frequency: Floats) -> Weights:
        """Build additive weights from effects per counted allele. Zero effects are dropped."""
        keep_mask = effects != 0
        by_dosage = np.outer(effects[keep_mask], [0.0, 1.0, 2.0])
        return cls(variant_indices[keep_mask], by_dosage, frequency[keep_mask])

    @classmethod
    def from_terms(cls, variant_indices: Integers, by_dosage: Floats, frequency: Floats) -> Weights:
        """Sum the terms of each variant, in any order. Its frequency is the largest that is not NaN."""
        if np.all(variant_indices[1:] > variant_indices[:-1]):
            return cls(variant_indices, by_dosage, frequency)
        order = np.argsort(variant_indices, kind="stable")
        starts = np.flatnonzero(np.diff(variant_indices[order], prepend=-1))
        return cls(
            variant_indices[order[starts]],
            np.add.reduceat(by_dosage[order], starts),
            np.fmax.reduceat(frequency[order], starts),
        )

    def select_range(self, start: int, stop: int) -> Weights:
        """Return the weights of the variants in [`start`, `stop`). The range with variant 0 gets `offset`."""
        selection = np.arange(*np.searchsorted(self.variant_indices, [start, stop]))
        return replace(
            self,
            variant_indices=self.variant_indices[selection],
            by_dosage=self.by_dosage[selection],
            frequency=self.frequency[selection],
            offset=self.offset if start == 0 < stop else 0.0,
        )

    def get_effects(self, variant_indices: Integers) -> Floats:
        """Return the effect of the first counted allele at `variant_indices`, or 0 without a weight."""
        if not len(self):
            return np.zeros(len(variant_indices))
        offsets = np.searchsorted(self.variant_indices, variant_indices).clip(max=len(self) - 1)
        effects = self.by_dosage[offsets, 1] - self.by_dosage[offsets, 0]
        return np.where(self.variant_indices[offsets] == variant_indices, effects, 0.0)

    def __len__(self) -> int:
        return len(self.variant_indices)


def compute_expected_weights(by_dosage: Floats, frequency: Floats) -> Floats:
    """Return the Hardy-Weinberg mean over axis 1 of `by_dosage`: 2 * frequency * an additive effect."""
    proportions = np.stack([(1 - frequency) ** 2, 2 * frequency * (1 - frequency), frequency**2], axis=1)
    return (proportions * by_dosage).sum(axis=1)


def is_additive(by_dosage: Floats) -> Mask:
    weight_0, weight_1, weight_2 = by_dosage.T
    return np.abs(weight_2 - 2 * weight_1 + weight_0) <= 1e-10 * np.abs(by_dosage).max(axis=1)


def find_multiallelic_sites(variants: pd.DataFrame) -> pd.Series:
    """Map the index of each variant at a multiallelic site to the index of the site's first variant.

    A site is one record with several ALT alleles, or adjacent records with one position and REF. A SNP and an
    indel in separate records are separate sites, since a haplotype can carry both.
    """
    positions = variants["position"].to_numpy()
    is_later_allele = np.asarray(variants.get("allele_index", np.ones(len(variants)))) > 1
    follows = is_later_allele | ((np.diff(positions, prepend=0) == 0) & (positions > 0))
    indices = np.flatnonzero(follows | np.roll(follows, -1))
    rows = variants.iloc[indices].reset_index(drop=True)
    rows["run"], rows["record"] = np.cumsum(~follows[indices]), np.cumsum(~is_later_allele[indices])
    rows["is_indel"] = rows["effect_allele"].str.len() != rows["other_allele"].str.len()
    rows["site"] = indices
    for keys in (["record"], ["run", "chromosome", "other_allele", "is_indel"], ["record"]):
        rows["site"] = rows.groupby(keys, observed=True)["site"].transform("min")
    is_distinct = ~rows.duplicated(["site", "effect_allele"]) & (rows["other_allele"] != "0")
    sites = pd.Series(rows["site"].to_numpy(np.int64), indices)[is_distinct.to_numpy()]
    return sites[sites.duplicated(keep=False)]
