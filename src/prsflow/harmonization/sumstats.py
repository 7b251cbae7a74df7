"""Harmonise external GWAS summary statistics with a cohort's variants, and impute the columns they omit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from prsflow.core.arrays import Floats, Mask
from prsflow.core.parallel import map_ordered
from prsflow.domain.genome import Genome
from prsflow.domain.results import ResultTables
from prsflow.harmonization import sumstats_qc
from prsflow.harmonization.candidates import SAME_ORDER, MatchStatus, SearchResult, search_batch
from prsflow.harmonization.coverage import build_match_log, raise_low_coverage, summarize_matches
from prsflow.harmonization.keys import VariantIndex, iter_chunks
from prsflow.harmonization.matching import (
    Matches,
    MomentsReader,
    deduplicate_matches,
    read_frequencies,
    resolve_palindromic_strands,
    resolve_with_liftover,
)
from prsflow.io.external import Batch, ExternalFile
from prsflow.io.sumstats.metadata import SummaryStatisticsInput
from prsflow.io.sumstats.reader import iter_sumstats_batches, open_sumstats, swap_allele_columns
from prsflow.io.sumstats.values import (
    convert_neg_log10_p_to_z,
    convert_z_to_neg_log10_p,
    fill_nan,
    parse_statistics,
    raise_missing_sample_size,
)

# A GWAS and a SNP array can have few variants in common, so this is far below a scoring file's minimum.
MIN_OVERLAP_FRACTION = 0.05
QC_WARNING_FRACTION = 0.1
MAX_Z_RATIO = 1.25
MAX_FLOAT64_NEG_LOG10_P = 323.3
COMMON_VARIANT_VARIANCE = 0.095  # 2pq at a minor allele frequency of 5%.
STATISTICS_COLUMNS = ("beta", "standard_error", "z", "neg_log10_p", "frequency", "n", "n_effective")


@dataclass(frozen=True)
class HarmonizedStatistics:
    """`statistics` is sorted by `variant_index`, and refers to the genotypes' counted allele."""

    statistics: pd.DataFrame
    log: pd.DataFrame
    tables: ResultTables


def harmonize_sumstats(
    sumstats: SummaryStatisticsInput,
    variants: pd.DataFrame,
    read_moments: MomentsReader,
    *,
    genome: Genome,
    genome_build: str | None,
    min_coverage: float,
    threads: int,
    chains: Sequence[str] = (),
) -> HarmonizedStatistics:
    """Read `sumstats`, align it to the counted alleles of `variants`, and apply quality control.

    Raises `InputError` if the matched fraction is below both `min_coverage` and MIN_OVERLAP_FRACTION.
    """
    file = open_sumstats(sumstats)
    if variants["effect_allele"].head(1000).isin(["1", "2", "3", "4"]).mean() > 0.5:  # Numeric on both sides.
        file = replace(
            file, metadata={key: file.metadata[key] for key in file.metadata.keys() - {"numeric_alleles"}}
        )
    search_file = partial(_search_file, variants=variants, genome=genome, threads=threads)
    matches = resolve_with_liftover(file, search_file, genome_build, chains, len(variants))
    if "ambiguous_alleles" in file.metadata:
        _validate_overlap(matches, len(variants), min_coverage)
        is_swapped, evidence = sumstats_qc.infer_effect_allele(matches, read_moments)
        if is_swapped:
            del matches
            file = replace(swap_allele_columns(file), file_format="a table with the alleles A1 and A2")
            matches = resolve_with_liftover(file, search_file, genome_build, chains, len(variants))
        template = "The effect allele is '{effect_allele_column}', because {evidence}."
        column_name = file.columns["effect_allele"]
        matches.add_diagnostic(
            "info", "effect_allele_inferred", template, effect_allele_column=column_name, evidence=evidence
        )
    resolve_palindromic_strands(matches, read_moments)
    sumstats_qc.validate_beta_scale(matches)
    z_ratio = _derive_z_from_p(matches.values)
    deduplicate_matches(matches, (_get_signs(matches) * matches.values["z"])[:, None])
    _validate_overlap(matches, len(variants), min_coverage)

    count_before_qc = matches.matched_count
    _align_values(matches, variants["chromosome"].isin(["X", "XY"]).to_numpy(), read_moments)
    _impute_values(matches, sumstats)
    sumstats_qc.filter_variants(matches)
    _validate_overlap(matches, len(variants), min_coverage)
    _add_warnings(matches, count_before_qc, z_ratio)
    matches.values["frequency"] = fill_nan(matches.values["frequency"], matches.values["cohort_frequency"])
    tables = summarize_matches(matches, "sumstats")
    # To limit peak memory, free the temporary columns and build the log before converting to float64.
    matches.values = {name: matches.values[name] for name in STATISTICS_COLUMNS}
    log = build_match_log(matches, variants["id"])
    values, variant_indices = matches.values, matches.variant_indices
    del matches
    columns = {name: values.pop(name).astype(float, copy=False) for name in STATISTICS_COLUMNS}
    statistics = pd.DataFrame({"variant_index": variant_indices, **columns}, copy=False)
    return HarmonizedStatistics(statistics, log, tables)


def _search_file(
    file: ExternalFile, variants: pd.DataFrame, genome: Genome, threads: int
) -> Iterable[SearchResult]:
    """Return a lazy search result per batch."""
    index = VariantIndex(variants, genome)  # Large, so not cached: it is freed after the last batch.
    # In GWAS-SSF 25 is MT, whereas in PLINK it is the pseudo-autosomal region.
    has_ssf_codes = genome.is_human and file.file_format in ("GWAS-SSF", "GWAS Catalog harmonised")

    def parse_and_search(batch: Batch) -> SearchResult:
        if has_ssf_codes and "chromosome" in batch:
            batch["chromosome"] = pc.if_else(pc.equal(batch["chromosome"], "25"), "MT", batch["chromosome"])
        values, has_effect, is_additive = parse_statistics(file, batch)
        status = np.where(has_effect, MatchStatus.MATCHED, MatchStatus.NO_EFFECT)
        status[~is_additive] = MatchStatus.NOT_ADDITIVE
        weights = np.nan_to_num(values["neg_log10_p"], posinf=MAX_FLOAT64_NEG_LOG10_P).astype(np.float32)
        return search_batch(file, batch, index, status=status, coverage_weights=weights, values=values)

    return map_ordered(parse_and_search, iter_sumstats_batches(file), threads)


def _get_signs(matches: Matches) -> Floats:
    return np.where(matches.has_flags(SAME_ORDER), np.float32(1), np.float32(-1))


def _derive_z_from_p(values: dict[str, Floats]) -> float:
    """Set z from the p-value, in place. Return the median ratio of the file's z to that z, or NaN.

    The p-value is more reliable than beta / SE: it may come from a saddlepoint or likelihood-ratio test, and
    a small beta is often rounded to one or two digits. A p-value of 0 gives only a rank, so its z is kept.
    """
    file_z, neg_log10_p = values["z"], values["neg_log10_p"]
    is_p_zero = np.isinf(neg_log10_p)
    if is_p_zero.any():
        implied = np.nan_to_num(convert_z_to_neg_log10_p(file_z[is_p_zero]))
        max_finite = neg_log10_p.max(where=~is_p_zero, initial=MAX_FLOAT64_NEG_LOG10_P)
        neg_log10_p[is_p_zero] = np.maximum(implied, max_finite + 1 + implied / 1000)
    abs_z = np.where(is_p_zero & np.isfinite(file_z), np.abs(file_z), convert_neg_log10_p_to_z(neg_log10_p))
    values["z"] = abs_z * np.sign(fill_nan(values["beta"], file_z))
    is_informative = np.isfinite(file_z) & (abs_z > 0.5)
    if not is_informative.any():
        return np.nan
    return float(np.median(np.abs(file_z[is_informative]) / abs_z[is_informative]))


def _validate_overlap(matches: Matches, cohort_variant_count: int, min_coverage: float) -> None:
    max_count = min(int(np.count_nonzero(matches.status != MatchStatus.NOT_ADDITIVE)), cohort_variant_count)
    min_fraction = min(MIN_OVERLAP_FRACTION, min_coverage)
    if matches.matched_count < max(min_fraction * max_count, 1):
        raise_low_coverage(
            matches,
            f"only {matches.matched_count:,} of a possible {max_count:,} variants can be used; "
            f"the minimum for summary statistics is {min_fraction:.0%}.",
        )


def _align_values(matches: Matches, is_x: Mask, read_moments: MomentsReader) -> None:
    """Align the values to the counted allele, and add cohort_frequency, allele_count and is_x."""
    values, signs = matches.values, _get_signs(matches)
    frequency, allele_count = (np.empty(len(signs), np.float32) for _ in range(2))
    for chunk in iter_chunks(len(signs)):
        variant_indices = matches.candidates.variant_indices[matches.active_rows[chunk]].astype(np.int64)
        frequency[chunk], allele_count[chunk] = read_frequencies(read_moments, variant_indices)
    values["cohort_frequency"], values["allele_count"] = frequency, allele_count
    sumstats_qc.validate_frequencies(matches)
    values["frequency"] = matches.get_aligned_frequency()
    values["beta"] *= signs
    values["z"] *= signs
    values["is_x"] = is_x[matches.variant_indices]


def _impute_values(matches: Matches, sumstats: SummaryStatisticsInput) -> None:
    """Impute missing standard errors, sample sizes and betas."""
    values = matches.values
    beta, standard_error, z = values["beta"], values["standard_error"], values["z"]
    np.divide(beta, z, out=standard_error, where=np.isnan(standard_error) & (z != 0))
    np.multiply(z, standard_error, out=beta, where=np.isnan(beta))
    frequency = fill_nan(values["frequency"], values["cohort_frequency"])
    variance = 2 * frequency * (1 - frequency)
    _impute_sample_sizes(matches, variance, sumstats)

    if np.isnan(beta).all():
        # In SDs of the trait (Zhu et al. 2016, Nat Genet 48:481); without n, up to a common factor.
        denominator = np.nan_to_num(values["n_effective"] + z**2, nan=1)
        standard_error[:] = 1 / np.sqrt(np.where(variance > 0, variance, np.nan) * denominator)
        beta[:] = z * standard_error
        matches.add_diagnostic(
            "info",
            "effects_from_z",
            "The file has no effect sizes, so they are derived from z and allele frequency.",
        )
    # If only some betas are missing, deriving them from z would mix two scales.
    matches.exclude_rows(np.isnan(beta), MatchStatus.NO_EFFECT)


def _impute_sample_sizes(matches: Matches, variance: Floats, sumstats: SummaryStatisticsInput) -> None:
    """Impute n and n_effective. `variance` is each variant's 2pq."""
    total, effective = (_impute_median(matches.values[name]) for name in ("n", "n_effective"))
    if np.isnan(effective).all():
        relative_size = np.ones_like(total) if np.isnan(total).all() else total
        scale = _estimate_sample_size_scale(matches, variance, relative_size)
        if sumstats.sample_size:
            effective = relative_size * (sumstats.sample_size / np.quantile(relative_size, 0.9))
        elif np.isnan(scale):
            effective = total
        else:
            effective = np.fmin(relative_size * scale, total)
            matches.add_diagnostic(
                "info",
                "sample_size_inferred",
                "The standard errors imply an effective sample size of {sample_size:,.0f}.",
                sample_size=float(np.median(effective)),
            )
    elif sumstats.sample_size:
        matches.add_diagnostic(
            "info",
            "sample_size_ignored",
            "The file has an effective sample size, so the score's `n` is ignored.",
        )
    if sumstats.needs_sample_size and np.isnan(effective).all():
        raise_missing_sample_size(matches.file)
    matches.values["n"], matches.values["n_effective"] = fill_nan(total, effective), effective


def _impute_median(values: Floats) -> Floats:
    is_missing = np.isnan(values)
    if is_missing.all() or not is_missing.any():
        return values
    return np.where(is_missing, np.median(values[~is_missing]), values)


def _estimate_sample_size_scale(matches: Matches, variance: Floats, relative_size: Floats) -> float:
    """Return the median of n_effective / `relative_size`; NaN unless the scale of the effects is known.

    For log odds and log hazard ratios, n_effective = 4 / (2pq SE^2) (Privé et al. 2022). For a standardized
    trait the numerator is 1. A beta on an unknown scale does not determine it.
    """
    standard_error = matches.values["standard_error"]
    is_informative = (variance > COMMON_VARIANT_VARIANCE) & np.isfinite(standard_error)
    is_standardized = matches.file.metadata.get("scale") == "standardized"
    if not ((is_standardized or matches.values["is_ratio"].all()) and is_informative.any()):
        return np.nan
    numerator = 1 if is_standardized else 4
    return float(np.median(numerator / (variance * standard_error**2 * relative_size)[is_informative]))


def _add_warnings(matches: Matches, count_before_qc: int, z_ratio: float) -> None:
    excluded_count = count_before_qc - matches.matched_count
    if excluded_count > QC_WARNING_FRACTION * count_before_qc:
        matches.add_diagnostic(
            "warning",
            "sumstats_qc_exclusions",
            "{excluded_count:,} of {matched_count:,} matched variants failed the checks of sample size, "
            "allele frequency and standard error. The match log lists them.",
            excluded_count=excluded_count,
            matched_count=count_before_qc,
        )
    if z_ratio > MAX_Z_RATIO or z_ratio < 1 / MAX_Z_RATIO:
        matches.add_diagnostic(
            "warning",
            "z_p_mismatch",
            "the median ratio of beta / SE to the z implied by the p-value is {z_ratio:.2g}. "
            "The p-values were used; check that the column names match their contents.",
            z_ratio=z_ratio,
        )
