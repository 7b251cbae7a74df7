"""Resolve the candidates of an entire file: genome build, ambiguous matches, strand and duplicate rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.diagnostics import Diagnostic, Level, Message
from prsflow.harmonization.candidates import (
    COMPATIBLE,
    KEY_MATCH,
    MIRRORED,
    PALINDROMIC,
    SAME_LOCUS,
    SAME_ORDER,
    SAME_STRAND,
    SHARED_REFERENCE,
    SINGLE_ALLELE,
    TIED,
    Candidates,
    MatchStatus,
    SearchResult,
    concat_search_results,
)
from prsflow.harmonization.indels import (
    MAX_SWAPPED_FRACTION,
    exclude_opposite_indels,
    flag_unconfirmed_indels,
    list_control_snps,
)
from prsflow.harmonization.liftover import list_chains
from prsflow.io.external import ExternalFile

if TYPE_CHECKING:
    from prsflow.domain.genotypes.blocks import Moments

MomentsReader = Callable[[Integers], "Moments"]
"""Returns the genotype moments of the variants at the given ascending indices."""

MIN_INFORMATIVE_VARIANTS = 20
MAX_MOVED_FRACTION = 0.2  # Between builds nearly every variant moves; within a build, only some indels do.
MIN_COMPATIBLE_FRACTION = 0.7  # Two unrelated SNPs have compatible alleles about half of the time.
MIN_SINGLE_ALLELE_FLIP_FRACTION = 0.01
MIN_FRACTION_WITHOUT_LIFTOVER = 0.75
MAX_INDEL_FREQUENCY_DIFFERENCE = 0.3
MAX_SPORADIC_FLIP_FRACTION = 1e-4  # One flipped row in millions is no evidence about the strand of the rest.
MAX_PALINDROMIC_MAF = 0.4
MAX_STRAND_ERROR_RATE = 0.05
STRAND_VALIDATION_VARIANTS = 2000


@dataclass
class Matches:
    """The match state of every row of a file.

    `identifiers`, `status`, `candidates` and `coverage_weights` have one entry per row. `active_rows` indexes
    the rows that are not excluded. The arrays in `values`, and all masks, have one entry per active row.
    """

    file: ExternalFile
    identifiers: pa.Table
    status: Integers
    candidates: Candidates
    coverage_weights: Floats
    active_rows: Integers
    values: dict[str, np.ndarray]
    build_mismatch: Message | None = None
    diagnostics: list[Diagnostic] = field(default_factory=list)

    @property
    def matched_count(self) -> int:
        return len(self.active_rows)

    @property
    def variant_indices(self) -> Integers:
        return self.candidates.variant_indices[self.active_rows].astype(np.int64)

    def has_flags(self, flags: int) -> Mask:
        return self.candidates.flags[self.active_rows] & flags == flags

    def exclude_rows(self, mask: Mask, status: MatchStatus) -> None:
        if mask.any():
            self.status[self.active_rows[mask]] = status
            self.select_rows(np.flatnonzero(~mask))

    def select_rows(self, indices: Integers) -> None:
        self.active_rows = self.active_rows[indices]
        for name, column in self.values.items():
            self.values[name] = column[indices]

    def get_aligned_frequency(self) -> Floats:
        """Return the file's frequency of the genotypes' counted allele."""
        return np.where(self.has_flags(SAME_ORDER), self.values["frequency"], 1 - self.values["frequency"])

    def add_diagnostic(self, level: Level, code: str, template: str, **fields: Any) -> None:
        """Add a diagnostic whose message is prefixed with the file name."""
        message = Message("{file_name}: " + template, file_name=self.file.path.name, **fields)
        self.diagnostics.append(Diagnostic(code, level, message))


def resolve_matches(
    file: ExternalFile,
    results: Iterable[SearchResult],
    genome_build: str | None,
    *,
    counts_alleles: bool = False,
) -> Matches:
    """Match by locus and then by ID, or by ID alone if the genome builds differ.

    With `counts_alleles`, a row concerns one allele, not a contrast of two. It may then name only the REF
    allele of a multiallelic site, and the caller must pass the result to `resolve_indels`.
    """
    identifiers, status, by_locus, by_id, coverage_weights, has_values, values = concat_search_results(
        results
    )
    active_rows = np.flatnonzero(has_values).astype(np.int32)
    build_mismatch = _detect_build_mismatch(file.genome_build, genome_build, by_locus, by_id)
    best = by_id
    if build_mismatch is None:
        # Alleles on the same strand take priority over the kind of key that matched.
        best.copy_from(
            by_locus, by_locus.has_flags(KEY_MATCH) & (_rank_alleles(by_locus) >= _rank_alleles(by_id))
        )
    status[(status == MatchStatus.MATCHED) & ~best.has_flags(KEY_MATCH)] = MatchStatus.NOT_FOUND
    status[(status == MatchStatus.MATCHED) & ~best.has_flags(COMPATIBLE)] = MatchStatus.ALLELES_DIFFER
    matches = Matches(file, identifiers, status, best, coverage_weights, active_rows, values, build_mismatch)
    if build_mismatch:
        matches.add_diagnostic(
            "info",
            "genome_build_mismatch",
            "The genome builds differ: {evidence}. Variants were matched by ID only.",
            evidence=build_mismatch,
        )
    if (status[active_rows] != MatchStatus.MATCHED).any():
        matches.select_rows(np.flatnonzero(status[active_rows] == MatchStatus.MATCHED))
    if not counts_alleles:
        matches.exclude_rows(matches.has_flags(SHARED_REFERENCE), MatchStatus.SEVERAL_FIT)
    _exclude_ambiguous_matches(matches)
    is_ambiguous = exclude_opposite_indels(matches)
    if counts_alleles:
        matches.values["is_ambiguous_indel"] = is_ambiguous
    elif is_ambiguous.any():  # Quality control compares the frequencies of the others with the cohort's.
        matches.exclude_rows(is_ambiguous & ~_flag_verifiable_indels(matches), MatchStatus.AMBIGUOUS_INDEL)
    return matches


def resolve_with_liftover(
    file: ExternalFile,
    search_file: Callable[[ExternalFile], Iterable[SearchResult]],
    genome_build: str | None,
    chain_paths: Sequence[str],
    variant_count: int,
    *,
    counts_alleles: bool = False,
) -> Matches:
    """As `resolve_matches`, through whichever chain, or none, matches the most of the cohort's variants.

    A chain is tried if few rows match as they are or, if it is in `chain_paths`, the builds differ.
    """
    best = resolve_matches(file, search_file(file), genome_build, counts_alleles=counts_alleles)
    is_sufficient = best.matched_count >= MIN_FRACTION_WITHOUT_LIFTOVER * min(len(best.status), variant_count)
    if is_sufficient and not (chain_paths and best.build_mismatch):
        return best
    for chain in list_chains(chain_paths, file.genome_build, genome_build):
        lifted_file = replace(file, chain_path=chain.path, genome_build=None)
        lifted = resolve_matches(lifted_file, search_file(lifted_file), None, counts_alleles=counts_alleles)
        if not lifted.build_mismatch and lifted.matched_count > best.matched_count - bool(
            best.build_mismatch
        ):
            best = lifted
    if best.file.chain_path:
        is_unmapped, is_reversed = (
            np.asarray(pc.equal(best.identifiers["liftover"], name))
            for name in ("unmapped", "strand_changed")
        )
        best.status[is_unmapped & np.isin(best.status, [MatchStatus.NOT_FOUND, MatchStatus.NO_LOCATION])] = (
            MatchStatus.UNMAPPED
        )
        best.add_diagnostic(
            "info",
            "lifted_over",
            "its positions were lifted through {chain_name}: {reversed_count:,} changed strand, and "
            "{unmapped_count:,} are unmapped and can match by ID only.",
            chain_name=best.file.chain_path.name,
            reversed_count=np.count_nonzero(is_reversed),
            unmapped_count=np.count_nonzero(is_unmapped),
        )
    return best


def _rank_alleles(candidates: Candidates) -> Integers:
    return candidates.has_flags(COMPATIBLE) * (candidates.flags // SAME_STRAND)


def _detect_build_mismatch(
    file_build: str | None, genome_build: str | None, by_locus: Candidates, by_id: Candidates
) -> Message | None:
    """Return the evidence that the file's positions are in another genome build, or None."""
    if file_build and genome_build and file_build != genome_build:
        return Message(
            "the file is in {file_build} and the genotypes are in {genome_build}",
            file_build=file_build,
            genome_build=genome_build,
        )
    id_count = np.count_nonzero(by_id.has_flags(COMPATIBLE))
    moved_count = id_count - np.count_nonzero(by_id.has_flags(COMPATIBLE | SAME_LOCUS))
    locus_count = np.count_nonzero(by_locus.has_flags(KEY_MATCH))
    compatible_count = np.count_nonzero(by_locus.has_flags(COMPATIBLE))
    if moved_count > max(MAX_MOVED_FRACTION * id_count, compatible_count):
        return Message(
            "{moved_count:,} of {id_count:,} shared IDs have different positions in the genotypes",
            moved_count=moved_count,
            id_count=id_count,
        )
    flipped_count = compatible_count - np.count_nonzero(by_locus.has_flags(COMPATIBLE | SAME_STRAND))
    # A single allele is compatible with any SNP on one of the strands, so compare with the row count instead.
    is_single_allele = np.count_nonzero(by_locus.has_flags(COMPATIBLE | SINGLE_ALLELE)) > compatible_count / 2
    expected_count = len(by_locus.flags) if is_single_allele else locus_count
    is_random = (
        compatible_count < MIN_COMPATIBLE_FRACTION * expected_count and flipped_count > compatible_count / 5
    )
    if (
        locus_count >= MIN_INFORMATIVE_VARIANTS
        and is_random
        and id_count - moved_count < compatible_count / 2
    ):
        return Message(
            "at {locus_count:,} shared positions, {compatible_count:,} variants have compatible alleles and "
            "{flipped_count:,} of those are on the opposite strand, as expected by chance",
            locus_count=locus_count,
            compatible_count=compatible_count,
            flipped_count=flipped_count,
        )
    return None


def _exclude_ambiguous_matches(matches: Matches) -> None:
    """Exclude matches that assume a strand or allele-order convention which the other rows do not show."""
    is_flipped = ~matches.has_flags(SAME_STRAND)
    # With a single allele to compare, a rare strand flip is more likely a third allele at the locus.
    if is_flipped.sum() < MIN_SINGLE_ALLELE_FLIP_FRACTION * (~matches.has_flags(PALINDROMIC)).sum():
        matches.exclude_rows(is_flipped & matches.has_flags(SINGLE_ALLELE), MatchStatus.ALLELES_DIFFER)
    # An insertion and a deletion can have the same two alleles. They are distinguishable only if the file's
    # effect allele is consistently the counted allele.
    is_mirrored, is_swapped = matches.has_flags(MIRRORED), ~matches.has_flags(SAME_ORDER)
    has_consistent_order = (is_swapped & ~is_mirrored).sum() < MAX_SWAPPED_FRACTION * (~is_mirrored).sum()
    is_distinguishable = has_consistent_order & ~matches.has_flags(SINGLE_ALLELE)
    matches.exclude_rows(
        matches.has_flags(TIED) | (is_mirrored & ~is_distinguishable), MatchStatus.SEVERAL_FIT
    )


def _flag_verifiable_indels(matches: Matches) -> Mask:
    """Return the rows whose frequency can show that the file and the genotypes have the same rare allele."""
    frequency = matches.values.get("frequency", np.nan)
    is_other_allele_only = matches.has_flags(SINGLE_ALLELE) & ~matches.has_flags(SAME_ORDER)
    return (np.minimum(frequency, 1 - frequency) < MAX_PALINDROMIC_MAF) & ~is_other_allele_only


def resolve_indels(
    matches: Matches, read_moments: MomentsReader, flag_insertions: Callable[[Matches, Mask], Mask] | None
) -> None:
    """Exclude the ambiguous indels that neither `flag_insertions` nor allele frequency confirms.

    The ALT allele is usually the rare one, so opposite indels have opposite minor alleles.
    """
    _exclude_indels_by_frequency(matches, read_moments)
    is_ambiguous = matches.values.pop("is_ambiguous_indel")
    if flag_insertions:
        is_ambiguous &= ~flag_insertions(matches, is_ambiguous)
    indices = np.flatnonzero(is_ambiguous & _flag_verifiable_indels(matches))
    if len(indices) and _can_infer_strands(matches, list_control_snps(matches), read_moments):
        is_ambiguous[indices] = _infer_strands(matches, indices, read_moments) <= 0
    matches.exclude_rows(is_ambiguous, MatchStatus.AMBIGUOUS_INDEL)


def _exclude_indels_by_frequency(matches: Matches, read_moments: MomentsReader) -> None:
    """Exclude unconfirmed indels whose frequency in the file is far outside the cohort's interval."""
    file_frequency = matches.get_aligned_frequency()
    is_opposite = flag_unconfirmed_indels(matches) & ~np.isnan(file_frequency)
    frequency, allele_count = read_frequencies(read_moments, matches.variant_indices[is_opposite])
    lower, upper = compute_wilson_interval(frequency, allele_count, z=4.5)
    distance = np.maximum(lower - file_frequency[is_opposite], file_frequency[is_opposite] - upper)
    is_opposite[is_opposite] = distance > MAX_INDEL_FREQUENCY_DIFFERENCE
    matches.exclude_rows(is_opposite, MatchStatus.OPPOSITE_INDEL)


def deduplicate_matches(matches: Matches, effects: Floats, effect_types: Integers | None = None) -> None:
    """Sort by variant. Of a variant's duplicate rows, keep the first if their effects are equal, else none.

    `effects` is [active rows, k], aligned to the counted allele. Rows with different `effect_types`, which
    range from 0 to 3, are not duplicates.
    """
    keys = matches.variant_indices if effect_types is None else matches.variant_indices * 4 + effect_types
    if np.all(keys[1:] > keys[:-1]):
        return
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    duplicates = np.flatnonzero(keys[1:] == keys[:-1]) + 1
    has_conflict = ~np.isclose(effects[order[duplicates]], effects[order[duplicates - 1]], atol=0).all(axis=1)
    sorted_rows = matches.active_rows[order]
    matches.status[sorted_rows[duplicates]] = MatchStatus.REPEATED
    matches.status[sorted_rows[np.isin(keys, keys[duplicates[has_conflict]])]] = MatchStatus.CONFLICTING
    matches.select_rows(order[matches.status[sorted_rows] == MatchStatus.MATCHED])


def resolve_palindromic_strands(matches: Matches, read_moments: MomentsReader) -> None:
    """If other variants are strand-flipped, orient A/T and C/G variants by frequency, or exclude them."""
    is_palindromic = matches.has_flags(PALINDROMIC)
    flipped_count = np.count_nonzero(~matches.has_flags(SAME_STRAND))
    max_flipped_count = MAX_SPORADIC_FLIP_FRACTION * np.count_nonzero(~is_palindromic)
    if not is_palindromic.any() or flipped_count <= max_flipped_count:
        return
    strands = np.zeros(len(is_palindromic))
    if _can_infer_strands(matches, np.flatnonzero(~is_palindromic), read_moments):
        strands[is_palindromic] = _infer_strands(matches, np.flatnonzero(is_palindromic), read_moments)
    matches.candidates.flags[matches.active_rows[strands < 0]] ^= SAME_STRAND | SAME_ORDER
    matches.add_diagnostic(
        "info",
        "palindromic_variants",
        "{flipped_count:,} variants are on the opposite strand, so the strand of {palindromic_count:,} "
        "palindromic (A/T and C/G) variants is ambiguous. Allele frequency resolved {resolved_count:,}; "
        "any others are excluded.",
        flipped_count=flipped_count,
        palindromic_count=np.count_nonzero(is_palindromic),
        resolved_count=np.count_nonzero(strands),
    )
    matches.exclude_rows(is_palindromic & (strands == 0), MatchStatus.STRAND_UNKNOWN)


def _can_infer_strands(matches: Matches, control_indices: Integers, read_moments: MomentsReader) -> bool:
    """Validate the inference on non-palindromic variants. It fails for MAFs and for distant ancestries."""
    stride = 1 + len(control_indices) // STRAND_VALIDATION_VARIANTS
    strands = _infer_strands(matches, control_indices[::stride], read_moments)
    return bool((strands < 0).sum() <= MAX_STRAND_ERROR_RATE * np.count_nonzero(strands))


def _infer_strands(matches: Matches, indices: Integers, read_moments: MomentsReader) -> Floats:
    """Return 1 where the file and the cohort have the same minor allele, -1 where not, and 0 if uncertain."""
    file_frequency = matches.get_aligned_frequency()[indices]
    is_informative = np.minimum(file_frequency, 1 - file_frequency) < MAX_PALINDROMIC_MAF
    frequency, allele_count = read_frequencies(read_moments, matches.variant_indices[indices[is_informative]])
    maf = np.minimum(frequency, 1 - frequency)
    is_certain = (maf < MAX_PALINDROMIC_MAF) & (compute_wilson_interval(maf, allele_count, z=2.5)[1] < 0.5)
    signs = np.sign((file_frequency[is_informative] - 0.5) * (frequency - 0.5))
    strands = np.zeros(len(indices))
    strands[is_informative] = np.where(is_certain, signs, 0)
    return strands


def read_frequencies(read_moments: MomentsReader, variant_indices: Integers) -> tuple[Floats, Floats]:
    """Return the counted allele's frequency and the called allele count, for indices in any order."""
    if not len(variant_indices):
        return np.zeros(0), np.zeros(0)
    unique_indices, inverse = np.unique(variant_indices, return_inverse=True)
    moments = read_moments(unique_indices)
    call_count = np.asarray(moments.called_count, float)
    return np.where(call_count > 0, moments.frequency, np.nan)[inverse], 2 * call_count[inverse]


def compute_wilson_interval(frequency: Floats, allele_count: Floats, z: float) -> tuple[Floats, Floats]:
    """Return the score interval of Wilson (1927) for a frequency; NaN where `frequency` is NaN."""
    correction = z**2 / np.maximum(allele_count, 1)
    center = frequency + correction / 2
    half_width = np.sqrt(correction * (frequency * (1 - frequency) + correction / 4))
    lower = np.maximum(center - half_width, 0) / (1 + correction)
    return lower, np.minimum((center + half_width) / (1 + correction), 1)
