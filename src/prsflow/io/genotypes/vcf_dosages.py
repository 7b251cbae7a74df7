"""The dosages of a VCF or BCF record. Each sample's comes from DS, else HDS, else GP, else GT."""

import math
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.core.errors import InputError
from prsflow.io.genotypes.variants import UNSPECIFIED_ALLELES, count_allele_copies

MISSING_ALLELE = -1
NO_ALLELE = -2  # Beyond a sample's ploidy.
_ROUNDING_TOLERANCE = 0.02
# A dosage scale is haploid if this many homozygotes are expected, in a sample or in a file, and none occurs.
_MIN_SAMPLE_HOMOZYGOTES, _MIN_FILE_HOMOZYGOTES = 15, 5


class VcfRecord(Protocol):
    """`locus` is chromosome:position, `alt_alleles` the ALT alleles, and `fields` FORMAT's keys."""

    locus: str
    alt_alleles: list[str]
    fields: list[str]

    def read_alleles(self) -> Floats:
        """Return GT as [ploidy, samples] allele indices."""

    def read_values(self, field: str) -> Floats:
        """Return a numeric `field` as [samples, values], NaN where missing."""


def compute_dosages(
    record: VcfRecord,
    allele_index: int,
    sample_ploidies: Integers | int = 0,
    missing_is_reference: bool = False,
) -> Floats:
    """Return dosages scaled to two copies, so that a haploid call is 0 or 2. NaN is missing.

    `sample_ploidies` scales a DS whose record does not show the sample's ploidy; 0 is unknown.
    """
    fields, alt_count = record.fields, len(record.alt_alleles)
    alleles = _read_valid_alleles(record) if "GT" in fields else None
    calls = None if alleles is None else _decode_gt(record, alleles, allele_index, missing_is_reference)
    dosages = None
    if "DS" in fields and alt_count:
        dosages = _decode_ds(record, allele_index, alleles, sample_ploidies)
    if "HDS" in fields and alt_count == 1 and (dosages is None or np.isnan(dosages).any()):
        dosages = _fill_missing(dosages, _decode_hds(record))
    if "GP" in fields and alt_count and (dosages is None or np.isnan(dosages).any()):
        dosages = _fill_missing(dosages, _decode_gp(record, allele_index))
    dosages = _fill_missing(dosages, calls)
    if dosages is None:
        raise InputError("the record has none of the fields DS, GP and GT. Export the file with one of them.")
    return dosages


def _fill_missing(dosages: Floats | None, fallback: Floats | None) -> Floats | None:
    if dosages is None or fallback is None:
        return fallback if dosages is None else dosages
    return np.where(np.isnan(dosages), fallback, dosages)


def infer_ploidies(
    records: Iterable[VcfRecord], read_sex: Callable[[], Integers], is_human: bool
) -> tuple[Integers, Integers]:
    """Return each sample's sex, and the ploidy of its DS scale, from X records. 0 is unknown.

    The evidence is, in order: ploidies in GT, HDS or GP; the declared sex; and, in humans, the absence of
    dosages above 1 where Hardy-Weinberg proportions predict many.
    """
    haploid_counts = diploid_counts = max_dosages = np.zeros(1)
    expected_homozygotes = 0.0
    for record in records:
        alleles = _read_valid_alleles(record) if "GT" in record.fields else None
        ploidies = _find_ploidies(record, alleles)
        haploid_counts, diploid_counts = haploid_counts + (ploidies == 1), diploid_counts + (ploidies == 2)
        if "DS" in record.fields and record.alt_alleles:
            dosages = np.nan_to_num(record.read_values("DS")[:, 0]) * (ploidies == 0)
            max_dosages = np.maximum(max_dosages, dosages)
            expected_homozygotes += (np.mean(dosages > 0.9) / 2) ** 2
    ploidies = np.select([haploid_counts > diploid_counts, diploid_counts > 0], [1, 2], 0)
    sex = ploidies * (ploidies == 1).any()  # Many callers write males as diploid too.
    if not max_dosages.any():
        return sex, ploidies
    ploidies = np.where(ploidies == 0, read_sex(), ploidies)
    is_unit_scale = max_dosages <= 1 + _ROUNDING_TOLERANCE
    if not is_unit_scale[ploidies == 1].all():
        return sex, np.full(len(ploidies), 2)
    is_unknown = ploidies == 0
    all_are_haploid = is_unit_scale.all() and expected_homozygotes * is_unknown.sum() >= _MIN_FILE_HOMOZYGOTES
    if is_human and (all_are_haploid or expected_homozygotes >= _MIN_SAMPLE_HOMOZYGOTES):
        ploidies[is_unknown] = np.where(is_unit_scale, 1, 2)[is_unknown]
        sex = np.where(is_unknown & (ploidies == 1).any(), ploidies, sex)
    elif is_human and (is_unknown & is_unit_scale & (max_dosages > 0.5)).any():
        raise InputError(
            "DS on X does not show whether a dosage of 1 is a male's only allele or one of a female's two. "
            "Export GT, or add to `genotypes` a PLINK fileset whose .fam has these samples' sexes."
        )
    return sex, ploidies


def _read_valid_alleles(record: VcfRecord) -> Floats:
    alleles = record.read_alleles()
    if alleles.max() > len(record.alt_alleles):
        raise InputError(
            f"GT refers to allele {alleles.max():.0f}, but ALT has {len(record.alt_alleles)}. "
            "Correct that record."
        )
    return alleles


def _find_ploidies(record: VcfRecord, alleles: Floats | None) -> Integers:
    """Return the ploidy that a sample's GT, HDS or GP shows, or 0. A missing GT shows none."""
    ploidies: Integers = np.zeros(1, np.int64)
    if alleles is not None:
        ploidies = (alleles != NO_ALLELE).sum(axis=0) * (alleles >= 0).any(axis=0)
    if "HDS" in record.fields and len(record.alt_alleles) == 1 and not ploidies.all():
        ploidies = np.where(ploidies, ploidies, np.isfinite(record.read_values("HDS")).sum(axis=1))
    if "GP" in record.fields and record.alt_alleles and not ploidies.all():
        value_counts = np.isfinite(record.read_values("GP")).sum(axis=1)
        is_haploid = value_counts == len(record.alt_alleles) + 1
        ploidies = np.where(ploidies, ploidies, np.where(is_haploid, 1, 2 * (value_counts > 0)))
    return ploidies


def _decode_gt(record: VcfRecord, alleles: Floats, allele_index: int, missing_is_reference: bool) -> Floats:
    """A partly missing call is missing. So is a call of <NON_REF>, or of REF in a block without reads."""
    ploidies = (alleles != NO_ALLELE).sum(axis=0, dtype=np.float32)
    is_missing = (ploidies == 0) | ((alleles == MISSING_ALLELE).any(axis=0) & (not missing_is_reference))
    unspecified_indices = [
        index for index, allele in enumerate(record.alt_alleles, 1) if allele in UNSPECIFIED_ALLELES
    ]
    if unspecified_indices:
        is_missing |= np.isin(alleles, unspecified_indices).any(axis=0)
    if len(unspecified_indices) == len(record.alt_alleles) and "DP" in record.fields:
        is_missing |= record.read_values("DP")[:, 0] == 0
    dosages = (alleles == allele_index).sum(axis=0, dtype=np.float32) * 2 / np.maximum(ploidies, 1)
    dosages[is_missing] = np.nan
    return dosages


def _decode_ds(
    record: VcfRecord, allele_index: int, alleles: Floats | None, sample_ploidies: Integers | int
) -> Floats:
    values = record.read_values("DS")
    if np.isnan(values).all():
        return values[:, 0]
    ploidies = _find_ploidies(record, alleles)
    if not ploidies.all():
        # Without other evidence, a single '.' is haploid only if the record has other haploid calls.
        is_single_dot = alleles is not None and (alleles != NO_ALLELE).sum(axis=0) == 1
        fallback = np.where(
            sample_ploidies, sample_ploidies, np.where(is_single_dot & (ploidies == 1).any(), 1, 2)
        )
        ploidies = np.where(ploidies, ploidies, fallback)
    if values.shape[1] != len(record.alt_alleles):
        raise InputError(
            f"DS has {values.shape[1]} value(s) per sample for {len(record.alt_alleles)} ALT allele(s). "
            "Give one per ALT allele, or remove the record."
        )
    dosages = values[:, allele_index - 1] * 2 / ploidies.astype(np.float32)
    if (invalid_mask := (dosages < -_ROUNDING_TOLERANCE) | (dosages > 2 + _ROUNDING_TOLERANCE)).any():
        raise InputError(
            f"DS is {values[invalid_mask.argmax(), allele_index - 1]:g}. It must be from 0 to 2, or to 1 "
            "where GT is haploid. Write '.' for a missing dosage, and a diploid GT if haploid dosages range "
            "up to 2."
        )
    return np.clip(dosages, 0, 2)


def _decode_hds(record: VcfRecord) -> Floats:
    """HDS, Minimac4's default output, has one dosage from 0 to 1 per haplotype."""
    values = record.read_values("HDS")
    if (invalid_mask := (values < -_ROUNDING_TOLERANCE) | (values > 1 + _ROUNDING_TOLERANCE)).any():
        raise InputError(f"HDS is {values[invalid_mask][0]:g}. It must be from 0 to 1, or '.' if missing.")
    ploidies = np.isfinite(values).sum(axis=1, dtype=np.float32)
    return np.clip(np.nansum(values, axis=1) * 2 / np.where(ploidies, ploidies, np.nan), 0, 2)


def _decode_gp(record: VcfRecord, allele_index: int) -> Floats:
    """Ploidy is inferred from the number of values. Those that sum above 2 are phred-scaled (VCF 4.2)."""
    values = record.read_values("GP").astype(float)
    values = np.where(np.nansum(values, axis=1, keepdims=True) > 2, 10 ** (-values / 10), values)
    value_counts, totals = np.isfinite(values).sum(axis=1), np.nansum(values, axis=1)
    dosages = np.full(len(values), np.nan, np.float32)
    for ploidy in (1, 2):
        allele_count = len(record.alt_alleles) + 1
        genotype_count = math.comb(allele_count + ploidy - 1, ploidy)
        if (sample_mask := (value_counts == genotype_count) & (totals > 0)).any():
            copies = count_allele_copies(ploidy, allele_count, allele_index)
            dosages[sample_mask] = (
                values[sample_mask, :genotype_count] @ copies / totals[sample_mask] * (2 / ploidy)
            )
    return np.clip(dosages, 0, 2)
