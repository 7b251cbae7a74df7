"""Find the related pairs of a cohort, if its variants can distinguish them from sampling noise."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri

from prsflow.core.arrays import Floats, Integers
from prsflow.core.diagnostics import Diagnostic, Message, SampleCount, create_info, create_warning
from prsflow.core.limits import MIN_CELL_COUNT
from prsflow.core.random import create_random_stream
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.results import ResultTables
from prsflow.qc import GenotypeCounts, thin_evenly
from prsflow.relatedness.families import (
    DUPLICATE,
    FIRST_DEGREE,
    SECOND_DEGREE,
    THIRD_DEGREE,
    FamilyGraph,
    draw_samples,
)
from prsflow.relatedness.king import (
    MIN_SHARED_CALLS,
    STAGE_VARIANTS,
    KinshipScreen,
    compute_kinship,
    compute_pair_counts,
    estimate_robust_sd,
)

_CALIBRATION_SAMPLES = 192
_MIN_SAMPLES_FOR_SCREEN = 2 * _CALIBRATION_SAMPLES
_MIN_INBREEDING, _MAX_INBREEDING = -0.2, 0.3  # Outside this range, heterozygosity misleads KING.
_NEAR_IDENTICAL_CUTOFFS = (DUPLICATE, 0.4, 0.45)
_MAX_CLUSTER_FRACTION = 0.1
# Opposite homozygotes per heterozygote: about 0.05 in full siblings, and only errors in a parent and child.
_MIN_SIBLING_OPPOSITE_RATIO = 0.012


@dataclass(frozen=True)
class Kinship:
    """`pairs` has sample indices `first` < `second`, and `kinship` above `cutoff`; both None if skipped.

    Where KING resolves first-degree relatives, `pairs` also has `is_sibling`, which marks full siblings.
    """

    pairs: pd.DataFrame | None
    tables: ResultTables
    cutoff: float | None = None


@dataclass(frozen=True)
class _Calibration:
    """Pair counts of a random subset of samples on two disjoint sets of chromosomes, to estimate noise."""

    pairs: Integers
    first_half: Integers
    second_half: Integers

    @property
    def kinship(self) -> Floats:
        return compute_kinship(self.first_half + self.second_half)

    @property
    def noise_sd(self) -> float:
        """The SD of an unrelated pair's kinship, bounded below by its value for unlinked variants."""
        sizes = np.maximum([self.first_half[:, 1:3].mean(), self.second_half[:, 1:3].mean()], 1)
        difference_sd = estimate_robust_sd(
            compute_kinship(self.first_half) - compute_kinship(self.second_half)
        )
        return float(max(difference_sd * np.sqrt(sizes.prod()) / sizes.sum(), 0.5 / np.sqrt(sizes.sum())))

    @property
    def is_widely_related(self) -> bool:
        """True if the top 1% of pairs on the first half of the chromosomes are related on the second."""
        first, second = np.nan_to_num(compute_kinship(self.first_half)), compute_kinship(self.second_half)
        top = np.nan_to_num(second[np.argsort(-first, kind="stable")[: len(first) // 100]])
        return len(top) >= 20 and top.mean() > THIRD_DEGREE + 3 * top.std() / len(top) ** 0.5


def find_relatives(
    genotypes: Genotypes,
    counts: GenotypeCounts,
    sample_indices: Integers,
    *,
    cutoff: float,
    min_cell_count: int = MIN_CELL_COUNT,
    seed: int,
    threads: int,
) -> Kinship:
    """Return the pairs of `sample_indices` whose kinship on the variants of `counts` exceeds `cutoff`.

    The cutoff is raised if it is within the noise. Inbred and clonal samples use the distance estimator, and
    so do non-human samples on which KING is too noisy, so that near-identical lines are always found.
    """
    if len(sample_indices) < 2:
        return _report_skipped("too_few_samples", Message("there are fewer than two samples"))
    if not len(counts.variant_indices):
        return _report_skipped("no_variants", Message("no autosomal variant passes quality control"))
    rng = create_random_stream(seed, "kinship")
    subset = draw_samples(genotypes.samples["IID"], sample_indices, _CALIBRATION_SAMPLES, rng)
    arguments = (genotypes, counts, sample_indices, _list_all_pairs(subset), cutoff, threads)
    has_enough_variants = len(counts.variant_indices) >= MIN_SHARED_CALLS
    kinship = None if has_enough_variants and is_far_from_equilibrium(counts) else _run_king(*arguments)
    estimator = "king"
    if kinship is None or (kinship.pairs is None and has_enough_variants and not genotypes.genome.is_human):
        kinship, estimator = _run_distance_estimator(*arguments), "distance"
    if kinship.pairs is None or kinship.cutoff is None:
        return kinship
    tables = ResultTables(
        *kinship.tables.diagnostics,
        _describe_pairs(kinship.pairs, kinship.cutoff, len(counts.variant_indices), estimator),
        kinship_histogram=_build_histogram(kinship.pairs, kinship.cutoff, min_cell_count),
    )
    return Kinship(kinship.pairs, tables, kinship.cutoff)


def is_far_from_equilibrium(counts: GenotypeCounts) -> bool:
    """Detect inbred lines and hybrids by F = variance / 2pq - 1. Uncertain dosages can only lower it."""
    moments = counts.moments
    expected = 2 * moments.frequency * (1 - moments.frequency)
    if moments.variance.sum() > (1 + _MAX_INBREEDING) * expected.sum():
        return True
    mask = counts.diploid_counts.sum(axis=1) >= 20  # F is biased downward in few samples.
    return bool(moments.variance[mask].sum() < (1 + _MIN_INBREEDING) * expected[mask].sum())


def _run_king(
    genotypes: Genotypes,
    counts: GenotypeCounts,
    sample_indices: Integers,
    calibration_pairs: Integers,
    cutoff: float,
    threads: int,
) -> Kinship:
    variant_indices, sample_count = counts.variant_indices, len(sample_indices)
    chromosomes, names = pd.factorize(genotypes.variants["chromosome"].take(variant_indices))
    if list(names) == ["0"]:  # Without a map, the two halves of the file stand in for chromosomes.
        chromosomes = 2 * np.arange(len(chromosomes)) // len(chromosomes)
    if not chromosomes.any():
        reason = Message("one chromosome cannot distinguish relatives from samples that share a haplotype")
        return _report_skipped("single_chromosome", reason)
    half_mask = np.isin(chromosomes, np.argsort(-np.bincount(chromosomes), kind="stable")[::2])
    calibration = _Calibration(
        calibration_pairs,
        compute_pair_counts(genotypes, variant_indices[half_mask], calibration_pairs, threads),
        compute_pair_counts(genotypes, variant_indices[~half_mask], calibration_pairs, threads),
    )
    tables = ResultTables()
    # At most 10% of samples may have a false relative, unless most pairs near the cutoff are true relatives.
    is_resolved = -ndtri(0.1 / sample_count) * calibration.noise_sd <= cutoff
    if not is_resolved and not calibration.is_widely_related:
        raised_cutoff = float(-ndtri(0.01 / sample_count) * calibration.noise_sd)
        if not raised_cutoff <= FIRST_DEGREE:  # Also true for NaN.
            reason = Message(
                "the {variant_count:,} variants are too few, given their LD, to tell relatives from noise",
                variant_count=len(variant_indices),
            )
            return _report_skipped("too_few_variants", reason)
        cutoff, tables = raised_cutoff, _report_raised_cutoff(cutoff, raised_cutoff)
    return Kinship(
        _find_pairs(genotypes, counts, sample_indices, calibration, cutoff, threads), tables, cutoff
    )


def _run_distance_estimator(
    genotypes: Genotypes,
    counts: GenotypeCounts,
    sample_indices: Integers,
    calibration_pairs: Integers,
    requested_cutoff: float,
    threads: int,
) -> Kinship:
    """Find the pairs that are outliers among random pairs, and at least those that are near-identical.

    Lines of one breeding pool are all related, so the cutoff rises until no cluster dominates the cohort.
    """
    counts = counts.take(np.isin(counts.variant_indices, _select_screen_variants(counts, DUPLICATE)))
    screen = KinshipScreen.from_genotypes(genotypes, counts.variant_indices, sample_indices, threads)
    mean_variance = float(np.average(counts.moments.variance, weights=counts.call_count**2.0))
    local_pairs = np.ascontiguousarray(np.searchsorted(sample_indices, calibration_pairs))
    background_sd = estimate_robust_sd(screen.compute_distance_kinship(local_pairs, mean_variance))
    outlier_cutoff = float(-ndtri(0.01 / len(sample_indices)) * background_sd)
    min_cutoff = max(requested_cutoff, min(outlier_cutoff, DUPLICATE))
    edges = screen.find_similar_pairs(min_cutoff, mean_variance, threads)
    kinship = screen.compute_distance_kinship(edges, mean_variance)
    all_mask, max_size = (
        np.ones(len(sample_indices), bool),
        max(_MAX_CLUSTER_FRACTION * len(sample_indices), 5),
    )
    for cutoff in (min_cutoff, *(higher for higher in _NEAR_IDENTICAL_CUTOFFS if higher > min_cutoff)):
        graph = FamilyGraph(np.arange(len(sample_indices)), edges[kinship > cutoff])
        if np.bincount(graph.label_families(all_mask)).max() <= max_size:
            break
    tables = _report_raised_cutoff(requested_cutoff, cutoff) if cutoff > requested_cutoff else ResultTables()
    return Kinship(_build_pair_table(sample_indices[edges], kinship, cutoff), tables, cutoff)


def _build_pair_table(pairs: Integers, kinship: Floats, cutoff: float, **columns: np.ndarray) -> pd.DataFrame:
    table = pd.DataFrame({"first": pairs[:, 0], "second": pairs[:, 1], "kinship": kinship, **columns})
    return table[kinship > cutoff].sort_values(["first", "second"], ignore_index=True)


def _report_raised_cutoff(requested_cutoff: float, cutoff: float) -> ResultTables:
    template = (
        "The variants cannot distinguish a kinship of {requested_cutoff:g} from that of random pairs, so the "
        "cutoff is {cutoff:.3f}. More distant relatives may be in different sets of the split."
    )
    return ResultTables(
        create_warning("kinship_cutoff_raised", template, requested_cutoff=requested_cutoff, cutoff=cutoff)
    )


def _report_skipped(cause: str, reason: Message) -> Kinship:
    warning = create_warning(
        "kinship_skipped",
        "Kinship was skipped: {reason}. The split is grouped by declared families (FID) only.",
        cause=cause,
        reason=reason,
    )
    return Kinship(None, ResultTables(warning))


def _list_all_pairs(sample_indices: Integers) -> Integers:
    return sample_indices[np.column_stack(np.triu_indices(len(sample_indices), 1))]


def _select_screen_variants(counts: GenotypeCounts, cutoff: float) -> Integers:
    """Select the most informative variant of each window. A lower `cutoff` requires more windows."""
    stage_count = int(np.clip(round(8 * (SECOND_DEGREE / cutoff) ** 2), 8, 24))
    indices = np.arange(len(counts.variant_indices))
    window_starts = thin_evenly(indices, stage_count * STAGE_VARIANTS)
    windows = np.searchsorted(window_starts, indices, side="right")
    frequency = counts.moments.frequency
    order = np.lexsort((-frequency * (1 - frequency) * counts.call_count, windows))
    return counts.variant_indices[order[window_starts]]


def _find_pairs(
    genotypes: Genotypes,
    counts: GenotypeCounts,
    sample_indices: Integers,
    calibration: _Calibration,
    cutoff: float,
    threads: int,
) -> pd.DataFrame:
    if len(sample_indices) < _MIN_SAMPLES_FOR_SCREEN:
        candidates = _list_all_pairs(sample_indices)
    else:
        screen_indices = _select_screen_variants(counts, cutoff)
        screen = KinshipScreen.from_genotypes(genotypes, screen_indices, sample_indices, threads)
        calibration_pairs = np.ascontiguousarray(np.searchsorted(sample_indices, calibration.pairs))
        candidates = sample_indices[
            screen.find_candidates(cutoff, calibration_pairs, calibration.kinship, threads)
        ]
    pair_counts = compute_pair_counts(genotypes, counts.variant_indices, candidates, threads)
    kinship = compute_kinship(pair_counts)
    if cutoff > FIRST_DEGREE:
        return _build_pair_table(candidates, kinship, cutoff)
    has_opposites = pair_counts[:, 3] > _MIN_SIBLING_OPPOSITE_RATIO * pair_counts[:, 1:3].min(axis=1)
    is_sibling = (kinship > FIRST_DEGREE) & (kinship <= DUPLICATE) & has_opposites
    return _build_pair_table(candidates, kinship, cutoff, is_sibling=is_sibling)


def _describe_pairs(pairs: pd.DataFrame, cutoff: float, variant_count: int, estimator: str) -> Diagnostic:
    duplicate_count = (pairs["kinship"] > DUPLICATE).sum()
    template = (
        "Sample pairs with a kinship above {cutoff:.3g}, from {variant_count:,} variants: {pair_count:,}."
    )
    if duplicate_count:
        template += " Duplicates, twins or near-identical lines among them: {duplicate_count:,}."
    return create_info(
        "related_pairs",
        template,
        estimator=estimator,
        cutoff=float(cutoff),
        variant_count=variant_count,
        pair_count=SampleCount(len(pairs)),
        duplicate_count=SampleCount(duplicate_count),
    )


def _build_histogram(pairs: pd.DataFrame, cutoff: float, min_cell_count: int) -> pd.DataFrame:
    """Count pairs in bins of 0.01, merging adjacent bins until each has at least `min_cell_count`."""
    edges = np.append(cutoff, np.arange(np.floor(100 * cutoff) + 1, 51) / 100)
    counts = np.histogram(pairs["kinship"], edges)[0]
    bins: list[list[float]] = []
    for index in np.flatnonzero(counts):
        if not bins or (bins[-1][2] >= min_cell_count and counts[index:].sum() >= min_cell_count):
            bins.append([edges[index], 0, 0])
        bins[-1][1:] = edges[index + 1], bins[-1][2] + counts[index]
    return pd.DataFrame(bins if len(pairs) >= min_cell_count else [], columns=["low", "high", "pairs"])
