"""Quality control: genotype counts, and the filters on variants and samples. None uses an outcome."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import chdtri, ndtri, xlogy

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.diagnostics import Diagnostic, create_info, create_warning
from prsflow.core.errors import InputError
from prsflow.domain.genome import Genome
from prsflow.domain.genotypes.blocks import Block, Dosages, Moments
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.results import ResultTables, concat_tables, record_exclusion
from prsflow.domain.settings import (
    DEFAULT_SAMPLE_CALL_RATE,
    DEFAULT_VARIANT_CALL_RATE,
    QualityControlSettings,
)
from prsflow.io.tables.streams import read_text

_FEMALE = 2


@dataclass(frozen=True)
class GenotypeCounts:
    """Statistics of the counted allele for each of `variant_indices`, among the included samples.

    `diploid_counts` is [variants, 3]: the samples with 0, 1 and 2 copies, for the Hardy-Weinberg test. It
    counts only females on X, and is zero for fractional dosages, whose rounding inflates heterozygosity.
    """

    variant_indices: Integers
    call_count: Integers
    dosage_sum: Floats
    dosage_square_sum: Floats
    diploid_counts: Integers

    @property
    def moments(self) -> Moments:
        return Moments(self.call_count, self.dosage_sum, self.dosage_square_sum)

    @property
    def minor_allele_count(self) -> Floats:
        return np.minimum(self.dosage_sum, 2 * self.call_count - self.dosage_sum)

    @property
    def minor_allele_frequency(self) -> Floats:
        return self.minor_allele_count / np.maximum(2 * self.call_count, 1)

    @classmethod
    def concat(cls, shards: Sequence[GenotypeCounts]) -> GenotypeCounts:
        integers = np.empty(0, np.int64)
        empty = cls(integers, integers, np.empty(0), np.empty(0), np.empty((0, 3), np.int32))
        fields = zip(*(vars(shard).values() for shard in (empty, *shards)), strict=True)
        return cls(*map(np.concatenate, fields))

    def take(self, selection: Integers | Mask) -> GenotypeCounts:
        return GenotypeCounts(*(array[selection] for array in vars(self).values()))

    def merge(self, replacements: GenotypeCounts) -> GenotypeCounts:
        """Return the union, sorted by variant index, in which `replacements` takes precedence."""
        combined = GenotypeCounts.concat([replacements, self])
        return combined.take(np.unique(combined.variant_indices, return_index=True)[1])


def count_genotypes(
    genotypes: Genotypes, variant_indices: Integers, sample_mask: Mask, threads: int
) -> GenotypeCounts:
    """Compute every statistic that the variant filters need, in one pass."""
    x_mask = genotypes.genome.is_x(genotypes.variants["chromosome"].take(variant_indices))
    female_mask = sample_mask & (genotypes.samples["sex"] == _FEMALE).to_numpy()

    def count_block(block: Block, chunk: slice) -> GenotypeCounts:
        calls = block.to_calls()
        diploid = calls.count_genotypes(sample_mask)[:, :3]
        moments = Moments(diploid.sum(axis=1), diploid @ [0.0, 1.0, 2.0], diploid @ [0.0, 1.0, 4.0])
        diploid[x_mask[chunk]] = calls.take(x_mask[chunk]).count_genotypes(female_mask)[:, :3]
        if isinstance(block, Dosages):
            rounded_moments, moments = moments, block.compute_moments(sample_mask)
            diploid[moments.sum_of_squares != rounded_moments.sum_of_squares] = 0
        return GenotypeCounts(
            variant_indices[chunk],
            moments.called_count,
            moments.total,
            moments.sum_of_squares,
            diploid.astype(np.int32),
        )

    return GenotypeCounts.concat(list(genotypes.map_blocks(count_block, variant_indices, threads)))


def compute_sample_call_rates(
    genotypes: Genotypes, counts: GenotypeCounts, sample_mask: Mask, *, variant_call_rate: float, threads: int
) -> Floats:
    """Return each sample's call rate over the variants of `counts` that reach `variant_call_rate`.

    Without that restriction, merging two arrays would fail every sample on the smaller one. The top decile of
    variants is always used, so that failed samples cannot exclude every variant.
    """
    sample_count = np.count_nonzero(sample_mask)
    top_decile = np.quantile(counts.call_count, 0.9) if len(counts.variant_indices) else 0
    passing = counts.take(counts.call_count >= min(variant_call_rate * sample_count, top_decile))
    incomplete_indices = passing.variant_indices[passing.call_count < sample_count]
    missing_counts = genotypes.map_blocks(
        lambda block, _: block.to_calls().count_missing_per_sample(), incomplete_indices, threads
    )
    variant_count = max(len(passing.variant_indices), 1)
    return (variant_count - sum(missing_counts, np.zeros(len(sample_mask)))) / variant_count


def thin_evenly(indices: Integers, max_count: int) -> Integers:
    """Return at most `max_count` evenly spaced elements of `indices`."""
    return indices if len(indices) <= max_count else indices[np.arange(max_count) * len(indices) // max_count]


MAX_STRUCTURE_VARIANTS = 100_000
# Mean imputation only lowers the variance of a sparse variant, which may segregate in a few families.
RELAXED_CALL_RATES = (0.05, 0.5)  # Of variants, and of samples.
_MAX_HARDY_WEINBERG_FRACTION, _MIN_HARDY_WEINBERG_FAILURES = 0.1, 10
_PREFLIGHT_VARIANT_COUNTS = (2_000, 50_000)
# In a biobank, negligible departures are significant. Inbreeding coefficients in this range always pass.
_MIN_TOLERATED_INBREEDING, _MAX_TOLERATED_INBREEDING = -0.02, 0.15


def select_structure_variants(variants: pd.DataFrame, genome: Genome) -> Integers:
    """Return the indices of the autosomal variants that sample call rates, kinship and PCA use.

    They are those with the smallest hashes of their loci, well imputed ones first. Selecting within each
    file, and again from any superset of those selections, therefore gives the same variants.
    """
    autosomal_mask = genome.is_autosome(variants["chromosome"]) & genome.is_eligible(variants)
    indices = np.flatnonzero(autosomal_mask & _has_two_alleles(variants))
    if len(indices) <= MAX_STRUCTURE_VARIANTS:
        return indices
    # Chromosome codes depend on which files were read, so numerals are hashed instead.
    name_indices, names = pd.factorize(variants["chromosome"])
    numerals = np.array([int(name) if name.isdecimal() else 0 for name in names])[name_indices[indices]]
    positions = variants["position"].to_numpy(np.int64)[indices]
    hashes = pd.util.hash_array(numerals << 32 | positions)
    hashes[positions == 0] = pd.util.hash_array(variants["id"].take(indices[positions == 0]).to_numpy(object))
    keys = (variants["info"] < 0.8).to_numpy()[indices].astype(np.uint64) << 63 | hashes >> 1
    max_key = np.partition(keys, MAX_STRUCTURE_VARIANTS - 1)[MAX_STRUCTURE_VARIANTS - 1]
    return indices[keys <= max_key]


def _has_two_alleles(variants: pd.DataFrame) -> Mask:
    effect, other = variants["effect_allele"], variants["other_allele"]
    return ((effect != other) & ~effect.isin(["0", "."]) & ~other.isin(["0", "."])).to_numpy()


@dataclass(frozen=True)
class QualityControlResult:
    """`variant_indices` pass every filter. `structure_counts` covers those for kinship and PCA.

    `exclusion_reasons` gives why an included sample is not in `sample_mask`, or ''.
    """

    sample_mask: Mask
    exclusion_reasons: np.ndarray
    variant_indices: Integers
    structure_counts: GenotypeCounts
    tables: ResultTables


def run_quality_control(
    genotypes: Genotypes,
    counts: GenotypeCounts,
    included_mask: Mask,
    qc: QualityControlSettings,
    threads: int,
) -> QualityControlResult:
    """Filter the samples of `included_mask`, then the variants of `counts`.

    A call rate that `qc` does not set has its default, unless missing calls are so common that the defaults
    would discard most of the data, as in genotyping by sequencing. It is then relaxed.
    """
    structure_indices = select_structure_variants(genotypes.variants, genotypes.genome)
    structure_mask = np.isin(counts.variant_indices, structure_indices)
    structure_counts, settings = counts.take(structure_mask), (qc.variant_call_rate, qc.person_call_rate)

    def apply_call_rates(*defaults: float) -> tuple[float, float, Mask, GenotypeCounts]:
        variant_rate, sample_rate = (
            default if setting is None else setting
            for setting, default in zip(settings, defaults, strict=True)
        )
        call_rates = compute_sample_call_rates(
            genotypes, structure_counts, included_mask, variant_call_rate=variant_rate, threads=threads
        )
        mask = included_mask & (call_rates >= sample_rate)
        updated = _update_borderline_counts(
            genotypes, counts, included_mask, mask, variant_rate, qc.maf, threads
        )
        return variant_rate, sample_rate, mask, updated

    variant_rate, sample_rate, sample_mask, updated = apply_call_rates(
        DEFAULT_VARIANT_CALL_RATE, DEFAULT_SAMPLE_CALL_RATE
    )
    warning = None
    if None in settings and _is_mostly_discarded(
        genotypes, updated, included_mask, sample_mask, variant_rate
    ):
        variant_rate, sample_rate, sample_mask, updated = apply_call_rates(*RELAXED_CALL_RATES)
        warning = create_warning(
            "call_rates_relaxed",
            "Missing calls are too common for the default call rates, so `qc.variant_call_rate` is "
            "{variant_call_rate:g} and `qc.person_call_rate` is {person_call_rate:g}. Missing calls are "
            "mean-imputed; imputing them from haplotypes first may improve accuracy.",
            variant_call_rate=variant_rate,
            person_call_rate=sample_rate,
        )
    if not sample_mask.any():
        raise InputError(
            f"No sample has a call rate of at least {sample_rate:.0%}. Check the genotypes, or lower "
            f"`qc.person_call_rate`. {_suggest_call_rates(counts, included_mask)}"
        )
    variant_mask, filter_flow = _filter_variants(genotypes, updated, int(sample_mask.sum()), variant_rate, qc)
    variant_indices, list_flow = _filter_listed_variants(
        genotypes.variants, counts.variant_indices[variant_mask], qc.variants
    )
    return QualityControlResult(
        sample_mask,
        np.where(included_mask & ~sample_mask, f"call rate below {sample_rate:g}", "").astype(object),
        variant_indices,
        updated.take(variant_mask & structure_mask),
        concat_tables([warning, filter_flow, list_flow]),
    )


def require_variants(result: QualityControlResult, counts: GenotypeCounts, included_mask: Mask) -> None:
    """Raise `InputError` if no variant of `counts` remains on which to fit weights."""
    if len(result.variant_indices):
        return
    flow = result.tables["flow"].query("lost > 0")
    causes = "; ".join(f"{row.step}: {row.lost:,}" for row in flow.itertuples())
    fix = "Change the setting under `qc` that excludes them, or check the genotypes and `genome`."
    if flow["step"].str.startswith("call rate").any():
        fix = _suggest_call_rates(counts, included_mask)
    raise InputError(
        f"None of {len(counts.variant_indices):,} variants passes quality control, so no weights can be "
        f"fitted ({causes}). {fix}"
    )


def validate_variant_qc(genotypes: Genotypes, sample_mask: Mask, qc: QualityControlSettings) -> None:
    """Raise `InputError` if quality control leaves none of an evenly spaced subset of the variants."""
    candidates = _filter_listed_variants(genotypes.variants, np.arange(genotypes.variant_count), qc.variants)[
        0
    ]
    qc = qc.model_copy(update={"variants": None})
    for max_count in _PREFLIGHT_VARIANT_COUNTS:
        counts = count_genotypes(genotypes, thin_evenly(candidates, max_count), sample_mask, 1)
        result = run_quality_control(genotypes, counts, sample_mask, qc, 1)
        if len(result.variant_indices):
            return
    require_variants(result, counts, sample_mask)


def _is_mostly_discarded(
    genotypes: Genotypes, counts: GenotypeCounts, included_mask: Mask, sample_mask: Mask, variant_rate: float
) -> bool:
    """Merged human arrays can lose most variants by design, or they would be confounded by batch."""
    min_variant_fraction = 0.1 if genotypes.genome.is_human else 0.75
    passing_count = np.count_nonzero(counts.call_count >= variant_rate * sample_mask.sum())
    has_few_variants = passing_count < min_variant_fraction * len(counts.call_count)
    return bool(has_few_variants or sample_mask.sum() < included_mask.sum() / 2)


def _suggest_call_rates(counts: GenotypeCounts, included_mask: Mask) -> str:
    median_rate = np.median(counts.call_count) / max(int(included_mask.sum()), 1)
    rate = np.floor(75 * median_rate) / 100
    return (
        f"The median variant has a call rate of {median_rate:.0%}: to keep most of the data, set "
        f"`qc: {{variant_call_rate: {rate:g}, person_call_rate: {rate:g}}}`."
    )


def _update_borderline_counts(
    genotypes: Genotypes,
    counts: GenotypeCounts,
    included_mask: Mask,
    passing_mask: Mask,
    variant_rate: float,
    maf: float,
    threads: int,
) -> GenotypeCounts:
    """Recount, in `passing_mask`, the variants whose filter result the failed samples could determine."""
    failed_count = np.count_nonzero(included_mask & ~passing_mask)
    if not failed_count or not passing_mask.any():
        return counts
    min_call_count, minor_count = variant_rate * np.count_nonzero(passing_mask), counts.minor_allele_count
    borderline_call_rate = counts.call_count - failed_count < min_call_count
    borderline_frequency = (minor_count - 2 * failed_count <= 2 * maf * counts.call_count) & (
        minor_count >= 2 * maf * min_call_count
    )
    mask = (counts.call_count >= min_call_count) & (borderline_call_rate | borderline_frequency)
    return counts.merge(count_genotypes(genotypes, counts.variant_indices[mask], passing_mask, threads))


def _filter_variants(
    genotypes: Genotypes,
    counts: GenotypeCounts,
    sample_count: int,
    variant_rate: float,
    qc: QualityControlSettings,
) -> tuple[Mask, ResultTables]:
    """Return the mask of `counts.variant_indices` that pass, and the exclusions of each filter in order."""
    variants = genotypes.variants.take(counts.variant_indices)
    common_mask = (counts.minor_allele_frequency >= qc.maf) & (counts.moments.variance > 1e-12)
    masks_by_step = {
        "not placed on a chromosome": genotypes.genome.is_eligible(variants),
        "on Y or MT": ~variants["chromosome"].isin(["Y", "MT"]).to_numpy(),
        "without two different alleles": _has_two_alleles(variants),
        f"imputation quality below {qc.info:g}": ~(variants["info"].to_numpy(float) < qc.info - 1e-7),
        f"call rate below {variant_rate:g}": counts.call_count / sample_count >= variant_rate,
        f"constant, or minor allele frequency below {qc.maf:g}": common_mask,
    }
    keep_mask = np.ones(len(variants), bool)
    results: list[ResultTables | Diagnostic] = [
        record_exclusion("variants", "checked by quality control", 0, len(variants))
    ]
    for step, mask in masks_by_step.items():
        results.append(
            record_exclusion("variants", step, np.sum(keep_mask & ~mask), np.sum(keep_mask & mask))
        )
        keep_mask &= mask
    if qc.hardy_weinberg:
        failed_mask = flag_hardy_weinberg_failures(counts.diploid_counts[keep_mask], qc.hardy_weinberg)
        failed_count = int(failed_mask.sum())
        if failed_count > max(_MAX_HARDY_WEINBERG_FRACTION * len(failed_mask), _MIN_HARDY_WEINBERG_FAILURES):
            template = (
                "The Hardy-Weinberg filter was not applied: {fraction:.0%} of variants would fail, so the "
                "samples are not from a randomly mating population (for example clones, hybrids or crosses)."
            )
            results.append(
                create_info("hardy_weinberg_skipped", template, fraction=float(failed_mask.mean()))
            )
        else:
            keep_mask[keep_mask] = ~failed_mask
            step = f"Hardy-Weinberg p below {qc.hardy_weinberg:g}"
            results.append(record_exclusion("variants", step, failed_count, int(keep_mask.sum())))
    return keep_mask, concat_tables(results)


def _filter_listed_variants(
    variants: pd.DataFrame, variant_indices: Integers, path: str | None
) -> tuple[Integers, ResultTables]:
    """Return the `variant_indices` whose ID is a token of the file, which may be a list, .bim or table."""
    if path is None:
        return variant_indices, ResultTables()
    tokens = read_text(path).replace(",", " ").replace('"', " ").split()
    listed_indices = variant_indices[
        variants["id"].take(variant_indices).isin(set(tokens) - {"."}).to_numpy()
    ]
    if len(variant_indices) and not len(listed_indices):
        raise InputError(
            f"{path} (`qc.variants`) lists none of the candidate variants, such as "
            f"'{variants['id'].iloc[variant_indices[0]]}'. List the IDs of the genotype file, one per line."
        )
    excluded_count = len(variant_indices) - len(listed_indices)
    flow = record_exclusion("variants", "not listed in `qc.variants`", excluded_count, len(listed_indices))
    return listed_indices, flow


def flag_hardy_weinberg_failures(diploid_counts: Integers, p_value: float) -> Mask:
    """Flag the rows of [0, 1, 2 copies] counts whose heterozygosity population structure cannot explain.

    With F = 1 - observed / expected heterozygotes, structure only raises F (the Wahlund effect), at each
    variant by about the cohort's mean F times a chi-squared(1) variate. The null hypothesis is therefore a
    range of F, from just below 0 to that distribution's upper `p_value` quantile, and the test is the
    one-sided likelihood ratio against the nearer end. With strong structure, no heterozygote deficit fails.
    """
    sample_counts = diploid_counts.sum(axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        frequency = (diploid_counts[:, 1] / 2 + diploid_counts[:, 2]) / sample_counts
        inbreeding = 1 - diploid_counts[:, 1] / (2 * sample_counts * frequency * (1 - frequency))
    wahlund_effect = _estimate_wahlund_effect(inbreeding, frequency)
    max_inbreeding = _MAX_TOLERATED_INBREEDING + wahlund_effect * chdtri(1, p_value)
    mask = (inbreeding < _MIN_TOLERATED_INBREEDING) | (inbreeding > max_inbreeding)
    null_inbreeding = np.clip(inbreeding[mask], _MIN_TOLERATED_INBREEDING, max_inbreeding)
    expected = sample_counts[mask, None] * _compute_genotype_frequencies(frequency[mask], null_inbreeding)
    observed = diploid_counts[mask]
    mask[mask] = 2 * xlogy(observed, observed / expected).sum(axis=1) > ndtri(p_value) ** 2
    return mask


def _estimate_wahlund_effect(inbreeding: Floats, frequency: Floats) -> float:
    """Estimate the mean F from the median over common variants, which is robust to genotyping errors."""
    common = inbreeding[np.abs(frequency - 0.5) <= 0.45]
    return max(float(np.median(common)), 0) / chdtri(1, 0.5) if len(common) else 0


def _compute_genotype_frequencies(frequency: Floats, inbreeding: Floats) -> Floats:
    heterozygous = 2 * frequency * (1 - frequency) * (1 - inbreeding)
    return np.column_stack([1 - frequency - heterozygous / 2, heterozygous, frequency - heterozygous / 2])
