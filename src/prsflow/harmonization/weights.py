"""Harmonise scoring files with a cohort's genotypes, and check their coverage overall and per sample."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.diagnostics import SampleCount
from prsflow.core.errors import InputError
from prsflow.core.parallel import map_ordered
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.genotypes.ploidy import is_haploid, is_y, to_haploid_weights
from prsflow.domain.results import ResultTables
from prsflow.domain.weights import Weights, compute_expected_weights
from prsflow.harmonization.alignment import align_weights, build_weights, list_site_alleles
from prsflow.harmonization.calls import CallCounter
from prsflow.harmonization.candidates import KEY_MATCH, MatchStatus, SearchResult, search_batch
from prsflow.harmonization.coverage import (
    build_match_log,
    compute_coverage,
    raise_low_coverage,
    summarize_matches,
)
from prsflow.harmonization.fasta import ReferenceSequence
from prsflow.harmonization.indels import flag_insertions
from prsflow.harmonization.keys import VariantIndex, get_variant_index, parse_loci_from_ids
from prsflow.harmonization.matching import (
    MIN_INFORMATIVE_VARIANTS,
    Matches,
    MomentsReader,
    resolve_indels,
    resolve_palindromic_strands,
    resolve_with_liftover,
)
from prsflow.io.external import ExternalFile
from prsflow.io.scoring_files.header import open_scoring_file
from prsflow.io.scoring_files.reader import iter_scoring_batches, parse_weights

if TYPE_CHECKING:
    from prsflow.io.scoring_files.catalog import ScoringFileInput

# Files are held in memory until there are both this many of them and this many rows.
MIN_FILES_PER_PASS, MIN_ROWS_PER_PASS = 8, 3_000_000
MAX_CONCURRENT_FILES = 3  # More would contend for the GIL, and a large file takes a gigabyte.
MIN_FREQUENCY_SAMPLES = 50  # As in PLINK 2, which estimates no frequencies from fewer.
MAX_IMPUTATION_VARIANCE = 1e-3  # As a fraction of the score's variance: an error of 0.03 SD.
MAX_SPORADIC_MISSING_FRACTION = 0.1  # As in the default `qc.person_call_rate`.
MAX_SPORADIC_MISSING_CALLS = 2
MAX_DISCORDANT_FRACTION = 0.8
MIN_MAF_DISCORDANT_FRACTION = 0.25
_STATUSES_WITHOUT_IMPUTATION = (
    MatchStatus.MATCHED,
    MatchStatus.BAD_ALLELES,
    MatchStatus.REPEATED,
    MatchStatus.CONFLICTING,
)


@dataclass(frozen=True)
class HarmonizedWeights:
    weights: Weights
    tables: ResultTables
    _matches: Matches
    _variant_ids: pd.Series

    @property
    def log(self) -> pd.DataFrame:
        """The match log. It is built on demand, because scoring alone does not need it."""
        return build_match_log(self._matches, self._variant_ids)


@dataclass
class MatchedFile:
    """`expected_weights` has every row's mean contribution, or NaN if the row has no frequency."""

    matches: Matches
    expected_weights: Floats
    offset: float
    min_coverage: float


def harmonize_weights(
    scoring_files: Sequence[ScoringFileInput],
    genotypes: Genotypes,
    *,
    genome_build: str | None = None,
    sample_mask: Mask | None = None,
    missing_calls: str | None = None,
    chains: Sequence[str] = (),
    fasta: str | None = None,
    threads: int = 1,
    read_last_group: Callable[[CallCounter, Sequence[Weights]], None] | None = None,
) -> Iterator[HarmonizedWeights]:
    """Yield each file's weights, aligned to the counted alleles and with a frequency for every variant.

    Calls are counted among the samples in `sample_mask`. Raises `InputError` if the fraction of a file that
    is matched and called, by count or by squared weight, is below its `min_coverage`. A sample below that
    fraction is listed in `uncovered_samples`. `missing_calls` is the declared setting, if any.

    The genotypes are read once per group of files. `read_last_group` replaces the last of those
    passes: it must fill the counter, and receives the group's weights as they are before calls are counted.
    """
    sample_mask = np.ones(genotypes.sample_count, bool) if sample_mask is None else sample_mask
    index = get_variant_index(genotypes.variants, genotypes.genome)
    read_moments = partial(genotypes.compute_moments, sample_mask=sample_mask, threads=threads)
    match_file = partial(
        match_scoring_file,
        index=index,
        read_moments=read_moments,
        genome_build=genome_build,
        chains=chains,
        reference=ReferenceSequence(fasta, genotypes.genome) if fasta else None,
    )
    sample_count = int(sample_mask.sum())
    checks_imputation = missing_calls is None and sample_count < MIN_FREQUENCY_SAMPLES
    remaining_count = len(scoring_files)
    for files in _group_files(map_ordered(match_file, scoring_files, min(threads, MAX_CONCURRENT_FILES))):
        remaining_count -= len(files)
        terms = [_list_coverage_terms(file.matches, index.sites, checks_imputation) for file in files]
        tolerance = 0 if checks_imputation else MAX_SPORADIC_MISSING_FRACTION
        calls = CallCounter(genotypes, terms, sample_mask)
        if read_last_group and not remaining_count:
            read_last_group(calls, [build_weights(file.matches, index) for file in files])
        else:
            calls.read_genotypes(threads)
        for file, missing_sums in zip(files, calls.sum_missing_values(tolerance, threads), strict=True):
            matches = file.matches
            is_uncalled = calls.is_uncalled[calls.get_offsets(matches.variant_indices)]
            matches.exclude_rows(is_uncalled, MatchStatus.NOT_CALLED)
            _validate_coverage(matches, file.min_coverage)
            _validate_frequencies(file, calls)
            is_uncovered = _flag_uncovered_samples(file, missing_sums, sample_mask)
            if checks_imputation:
                _validate_imputation(matches, missing_sums[sample_mask & ~is_uncovered, 2], sample_count)
            if index.is_y[matches.variant_indices].any():
                _report_unknown_sex(matches, genotypes.samples["sex"].to_numpy()[sample_mask])
            weights = replace(
                calls.fill_frequencies(build_weights(matches, index)),
                offset=file.offset + _sum_absent_weights(file),
                uncovered_samples=np.flatnonzero(is_uncovered),
            )
            yield HarmonizedWeights(
                weights, summarize_matches(matches, "weights"), matches, genotypes.variants["id"]
            )


def _group_files(files: Iterable[MatchedFile]) -> Iterator[list[MatchedFile]]:
    group: list[MatchedFile] = []
    for file in files:
        group.append(file)
        row_count = sum(len(member.expected_weights) for member in group)
        if len(group) >= MIN_FILES_PER_PASS and row_count >= MIN_ROWS_PER_PASS:
            yield group
            group = []
    if group:
        yield group


def match_scoring_file(
    scoring_file: ScoringFileInput,
    index: VariantIndex,
    read_moments: MomentsReader,
    genome_build: str | None,
    chains: Sequence[str] = (),
    reference: ReferenceSequence | None = None,
) -> MatchedFile:
    """Match the rows to variants and align their weights, without counting the calls."""
    file = open_scoring_file(Path(scoring_file.path), scoring_file.columns)
    expected_weights: list[Floats] = []

    def search_file(candidate: ExternalFile) -> Iterator[SearchResult]:
        expected_weights.clear()
        for batch in iter_scoring_batches(file):
            parsed, frequency = parse_weights(file, batch), file.parse_frequencies(batch)
            status = np.where(
                parsed.has_weight, np.uint8(MatchStatus.MATCHED), np.uint8(MatchStatus.NO_EFFECT)
            )
            status[parsed.is_complex] = MatchStatus.HAPLOTYPE
            # A variant's contribution to the score's variance is proportional to its squared weight.
            weight_0, weight_1, weight_2 = parsed.by_dosage.T
            squares = np.nan_to_num(((weight_1 - weight_0) ** 2 + (weight_2 - weight_1) ** 2) / 2)
            values: dict[str, np.ndarray] = {
                "by_dosage": parsed.by_dosage,
                "effect_type": parsed.effect_types,
                "frequency": frequency,
            }
            result = search_batch(
                candidate,
                batch,
                index,
                status=status,
                coverage_weights=squares,
                values=values,
                reference=reference,
            )
            expected_weights.append(_compute_expected_terms(parsed.by_dosage, frequency, result, index))
            yield result

    matches = resolve_with_liftover(file, search_file, genome_build, chains, len(index), counts_alleles=True)
    resolve_palindromic_strands(matches, read_moments)
    resolve_indels(
        matches,
        read_moments,
        partial(flag_insertions, index=index, reference=reference) if reference else None,
    )
    align_weights(matches, index)
    return MatchedFile(matches, np.concatenate(expected_weights), file.offset, scoring_file.min_coverage)


def _compute_expected_terms(
    by_dosage: Floats, frequency: Floats, result: SearchResult, index: VariantIndex
) -> Floats:
    """Return each row's mean contribution. It is NaN on Y, where no constant fits both sexes."""
    expected = compute_expected_weights(by_dosage, frequency)
    if np.isnan(expected).all():
        return expected
    chromosomes = index.genome.normalize_chromosomes(result.identifiers["chromosome"].to_pandas())
    if (is_unplaced := np.asarray(chromosomes == "0")).any():
        id_chromosomes, _ = parse_loci_from_ids(result.identifiers["id"].filter(is_unplaced).combine_chunks())
        chromosomes[is_unplaced] = index.genome.normalize_chromosomes(id_chromosomes.to_pandas())
    haploid_mask, y_mask = is_haploid(chromosomes), is_y(chromosomes).copy()
    rows = np.flatnonzero(result.by_id.has_flags(KEY_MATCH))
    variant_indices = result.by_id.variant_indices[rows]
    haploid_mask[rows], y_mask[rows] = index.is_haploid[variant_indices], index.is_y[variant_indices]
    expected[haploid_mask] = compute_expected_weights(
        to_haploid_weights(by_dosage[haploid_mask]), frequency[haploid_mask]
    )
    return np.where(y_mask, np.nan, expected)


def _list_coverage_terms(
    matches: Matches, sites: pd.Series, checks_imputation: bool
) -> tuple[Integers, Floats]:
    """Return the variants to read, and what a missing call at each subtracts from a sample's coverage.

    The columns are the fractions by count and by weight and, if `checks_imputation`, the fraction by weight
    that the cohort's frequencies impute.
    """
    coverage, squares = compute_coverage(matches), matches.coverage_weights[matches.active_rows]
    count_fractions = np.full(len(squares), 1 / max(coverage.variant_count, 1))
    weight_fractions = squares * (coverage.weight_fraction / (squares.sum() or 1))
    columns = [count_fractions, weight_fractions]
    if checks_imputation:
        columns.append(weight_fractions * np.isnan(matches.values["frequency"]))
    allele_indices = list_site_alleles(matches, sites)["variant_index"].to_numpy()
    variant_indices, inverse = np.unique(
        np.concatenate([matches.variant_indices, allele_indices]), return_inverse=True
    )
    sums = [np.bincount(inverse[: len(squares)], column, len(variant_indices)) for column in columns]
    return variant_indices, np.column_stack(sums)


def _validate_coverage(matches: Matches, min_coverage: float) -> None:
    coverage = compute_coverage(matches)
    if coverage.min_fraction < min_coverage or (coverage.variant_count and not matches.matched_count):
        raise_low_coverage(
            matches,
            f"only {matches.matched_count:,} of its {coverage.variant_count:,} variants can be used: "
            f"{coverage.count_fraction:.1%} by count and {coverage.weight_fraction:.1%} by weight; "
            f"`min_coverage` is {min_coverage:g}.",
        )


def _validate_frequencies(file: MatchedFile, calls: CallCounter) -> None:
    """Reject frequencies that are the other allele's, and discard those that are the minor allele's."""
    matches, offsets = file.matches, calls.get_offsets(file.matches.variant_indices)
    file_frequency, cohort_frequency = matches.get_aligned_frequency(), calls.frequency[offsets]
    is_informative = (np.abs(file_frequency - 0.5) > 0.1) & (np.abs(cohort_frequency - 0.5) > 0.1)
    is_informative &= calls.called_count[offsets] >= MIN_FREQUENCY_SAMPLES
    if is_informative.sum() < MIN_INFORMATIVE_VARIANTS:
        return
    discordant_fraction = np.mean(((file_frequency > 0.5) != (cohort_frequency > 0.5))[is_informative])
    if discordant_fraction > MAX_DISCORDANT_FRACTION:
        raise InputError(
            f"{matches.file.describe_column('frequency')}: for {discordant_fraction:.0%} of variants this is "
            f"the frequency of the other allele, not of '{matches.file.columns['effect_allele']}'. If the "
            "allele columns are swapped, the score has the wrong sign: set `effect_allele` in `columns`. "
            "Otherwise, set `columns: {frequency: none}` (--columns frequency=none)."
        )
    if discordant_fraction > MIN_MAF_DISCORDANT_FRACTION and not (matches.values["frequency"] > 0.5).any():
        matches.values["frequency"][:] = file.expected_weights[:] = np.nan
        matches.add_diagnostic(
            "info",
            "minor_allele_frequencies",
            "The frequency column holds minor allele frequencies, and is ignored.",
        )


def _flag_uncovered_samples(file: MatchedFile, missing_sums: Floats, sample_mask: Mask) -> Mask:
    matches, coverage = file.matches, compute_coverage(file.matches)
    fractions = ([coverage.count_fraction, coverage.weight_fraction] - missing_sums[:, :2]).min(axis=1)
    is_uncovered = sample_mask & (fractions < file.min_coverage - 1e-5)  # The sums have single precision.
    # A few missing calls are imputed whatever their weight, as the study that fitted the score imputes them.
    sporadic_count = min(MAX_SPORADIC_MISSING_CALLS, matches.matched_count // 2)
    sporadic_fraction = max(MAX_SPORADIC_MISSING_FRACTION, sporadic_count / max(matches.matched_count, 1))
    is_uncovered &= missing_sums[:, 0] > sporadic_fraction * coverage.count_fraction + 1e-5
    if is_uncovered.any() and is_uncovered[sample_mask].all():
        raise InputError(
            f"{matches.file.path}: no sample has calls for more than {fractions[sample_mask].max():.1%} "
            f"of the score; `min_coverage` is {file.min_coverage:g}. If missing calls are 0/0, set "
            "`missing_calls: reference`. Otherwise impute the genotypes, or lower `min_coverage`."
        )
    if is_uncovered.any():
        matches.add_diagnostic(
            "warning",
            "samples_below_coverage",
            "the score is missing for {sample_count:,} sample(s) whose calls cover less than `min_coverage` "
            "({min_coverage:g}) of it.",
            sample_count=SampleCount(np.count_nonzero(is_uncovered)),
            min_coverage=file.min_coverage,
        )
    return is_uncovered


def _report_unknown_sex(matches: Matches, sex: Integers) -> None:
    if (sex == 0).any():
        matches.add_diagnostic(
            "warning",
            "y_without_sex",
            "it has variants on Y, and the genotypes give no sex for {sample_count:,} sample(s). Their calls "
            "on Y are scored, and their missing calls on Y contribute nothing.",
            sample_count=SampleCount(np.count_nonzero(sex == 0)),
        )


def _validate_imputation(matches: Matches, imputed_fractions: Floats, sample_count: int) -> None:
    """A dosage imputed from n samples has a sampling variance of 1/n times that of the genotype."""
    if imputed_fractions.max(initial=0) > MAX_IMPUTATION_VARIANCE * sample_count:
        raise InputError(
            f"{matches.file.path} has no allele frequencies to impute missing calls with, and "
            f"{sample_count} samples are too few to estimate them: one sample lacks "
            f"{imputed_fractions.max():.1%} of the weight. Add the column allelefrequency_effect, or score "
            f"{MIN_FREQUENCY_SAMPLES} or more samples together. To use these samples' frequencies anyway, "
            "set `missing_calls: impute` (--missing-calls impute)."
        )


def _sum_absent_weights(file: MatchedFile) -> float:
    """Return the expected contribution of the unused rows that have a frequency. Duplicates count once."""
    matches = file.matches
    is_absent = ~np.isin(matches.status, _STATUSES_WITHOUT_IMPUTATION)
    rows = np.flatnonzero(is_absent & np.isfinite(file.expected_weights))
    if not len(rows):
        return 0.0
    absent = (
        matches.identifiers.take(rows)
        .to_pandas()
        .assign(weight=file.expected_weights[rows])
        .drop_duplicates()
    )
    matches.add_diagnostic(
        "info",
        "absent_variants_imputed",
        "{variant_count:,} unmatched variants contribute their expected value, from the file's frequencies.",
        variant_count=len(absent),
    )
    return float(absent["weight"].sum())
