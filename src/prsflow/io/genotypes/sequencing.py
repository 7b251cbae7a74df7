"""Homozygous-reference genotypes that sequencing data leaves implicit.

A gVCF stores them as blocks, a variant-only VCF omits their sites, and a merge of variant-only VCFs writes
them as missing calls. Imputing any of these from allele frequencies would bias every score.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from prsflow.core.arrays import Integers, Mask
from prsflow.core.errors import InputError
from prsflow.domain.genome import Genome
from prsflow.domain.genotypes.blocks import MISSING, Block, Calls, Dosages
from prsflow.domain.genotypes.dataset import Reader
from prsflow.domain.genotypes.intrinsics import LOW_BITS
from prsflow.domain.settings import GenotypeOptions
from prsflow.io.fasta import MAX_INDEL_SHIFT_BASES, open_fasta
from prsflow.io.genotypes.variants import NO_ALLELE_NAME

NO_RECORD = -1
_PROBE_GENOTYPES, _PROBE_VARIANTS = 2**22, 256
_MIN_EVIDENCE_CALLS = 5
_MIN_VARIANT_ONLY_SITES = 15
_MIN_MERGED_MISSING_FRACTION = 0.2
_MIN_CARRIER_HETEROZYGOSITY = (
    0.6  # Among carriers it is at least 2/3 for a minor allele; in a backcross, 1/2.
)
_MIN_FASTA_AGREEMENT = 0.8  # About 1/4 of REF alleles, and 1/2 of scored SNPs, agree with another build.
_MIN_INFORMATIVE_SITES = 20


@dataclass(frozen=True)
class MissingAsReferenceReader:
    reader: Reader

    @property
    def has_dosages(self) -> bool:
        return self.reader.has_dosages

    def read(self, variant_indices: Integers) -> Block:
        block = self.reader.read(variant_indices)
        if isinstance(block, Dosages):
            return Dosages(block.values * (block.values != MISSING))
        return Calls((block.words | (block.words & LOW_BITS) << 1).view(np.uint8), block.sample_count)


def count_probe_variants(sample_count: int) -> int:
    """Return how many variants to inspect in order to classify a file."""
    return int(np.clip(_PROBE_GENOTYPES // sample_count, 8, _PROBE_VARIANTS))


def _count_leading_genotypes(reader: Reader, variant_count: int, sample_count: int) -> Integers:
    variant_indices = np.arange(min(variant_count, count_probe_variants(sample_count)))
    return reader.read(variant_indices).to_calls().count_genotypes()


def validate_missing_calls(path: Path, reader: Reader, variant_count: int, sample_count: int) -> None:
    """Reject data in which missing calls take the place of all homozygous-reference calls."""
    counts = _count_leading_genotypes(reader, variant_count, sample_count)
    if sample_count > 1:
        counts = counts[counts[:, 1] + counts[:, 2] > 0]  # Sites added from `fasta` have no carrier.
    zero_count, heterozygous_count, two_count, missing_count = counts.sum(axis=0)
    called_count = zero_count + heterozygous_count + two_count
    # PLINK 1 swaps the alleles where ALT is the more frequent, so either homozygote may be the absent one.
    lacks_homozygote = not zero_count or (
        not (counts[:, 0] * counts[:, 2]).any()
        and heterozygous_count > max(_MIN_CARRIER_HETEROZYGOSITY * called_count, 100)
    )
    missing_fraction = missing_count / max(called_count + missing_count, 1)
    has_evidence = min(called_count, missing_count) >= _MIN_EVIDENCE_CALLS
    if lacks_homozygote and has_evidence and missing_fraction >= _MIN_MERGED_MISSING_FRACTION:
        raise InputError(
            f"{path}: {missing_fraction:.0%} of the calls at the first {len(counts):,} variants are missing "
            "and none is homozygous reference, as after merging variant-only VCFs. Set `missing_calls` to "
            "`reference` to read them as 0/0, or to `impute` if they are unknown."
        )


def validate_reference_calls(path: Path, reader: Reader, variant_count: int, sample_count: int) -> None:
    """Reject a PLINK or BGEN conversion of a variant-only VCF, whose omitted sites cannot be restored."""
    counts = _count_leading_genotypes(reader, variant_count, sample_count)
    if not counts[:, 0].any() and np.count_nonzero(counts[:, 1] + counts[:, 2]) >= _MIN_VARIANT_ONLY_SITES:
        raise InputError(
            f"{path}: no call at the first {len(counts):,} variants is homozygous reference, so it was "
            "converted from a variant-only VCF and omits those sites. Use that VCF with `fasta`, or set "
            "`missing_calls` to `impute` if the omitted genotypes are unknown."
        )


def validate_bed_reference(path: Path, reader: Reader, variant_count: int, sample_count: int) -> None:
    """A .bed file does not identify REF. It is A2 for certain only if no call is homozygous A2."""
    counts = _count_leading_genotypes(reader, variant_count, sample_count)
    if counts[:, 0].any() and counts[:, 3].any():
        raise InputError(
            f"{path} does not record which allele is REF, which `missing_calls: reference` requires. Use the "
            "VCF, or convert it with plink2 --make-pgen."
        )


@dataclass(frozen=True)
class SiteResolver:
    """Finds the scored sites at which a VCF has implicit genotypes.

    `variants` is the file's complete table, with normalised loci and with `end`, the last base of each
    record. `fills_gaps` means that a site without a record, on a chromosome with records, is 0/0.
    """

    path: Path
    variants: pd.DataFrame
    genome: Genome
    options: GenotypeOptions
    fills_gaps: bool

    def infer_variants(self, sites: pd.DataFrame) -> pd.DataFrame:
        """Return a variant per implicit site. `source_index` is its block's row, or NO_RECORD."""
        sites = self.genome.normalize_loci(sites).assign(
            effect_allele=sites["effect_allele"].str.upper(), other_allele=sites["other_allele"].str.upper()
        )
        self._validate_positions(sites[sites["position"] == 0])
        sites = sites[sites["position"] > 0].drop(columns="id").drop_duplicates()
        sites_by_chromosome = dict(iter(sites.groupby("chromosome")))
        implicit = [
            (records, self._find_implicit_sites(records, sites_by_chromosome[name]))
            for name, records in self.variants[self.variants["position"] > 0].groupby("chromosome")
            if name in sites_by_chromosome
        ]
        implicit = [(records, sites) for records, sites in implicit if len(sites)]
        if not implicit:
            return pd.DataFrame({"source_index": np.zeros(0, np.int64)})
        if not self.options.fasta:
            raise self._create_fasta_error(pd.concat([sites for _, sites in implicit]))
        annotated = pd.concat(self._iter_annotated_sites(implicit), ignore_index=True)
        return self._assign_alleles(annotated, len(sites))

    def _validate_positions(self, unmapped_sites: pd.DataFrame) -> None:
        if unmapped_sites.empty:
            return
        absent_ids = unmapped_sites["id"][
            ~unmapped_sites["id"].isin(self.variants["id"].str.split(";").explode())
        ]
        if len(absent_ids):
            raise InputError(
                f"{self.path} has no records for sites that are homozygous reference, and "
                f"{len(absent_ids):,} scored variant(s) that it lacks, such as {absent_ids.iloc[0]}, have no "
                "position at which to look them up. Use a scoring file with positions together with `fasta`, "
                "or set `missing_calls` to `impute` if these genotypes are unknown."
            )

    def _find_implicit_sites(self, records: pd.DataFrame, sites: pd.DataFrame) -> pd.DataFrame:
        """Return one chromosome's `sites` that lie in a reference block or a gap, with `source_index`."""
        positions = sites["position"].to_numpy()
        is_block = records["effect_allele"] == NO_ALLELE_NAME
        blocks, calls = records[is_block], records[~is_block]
        source_indices = _find_covering_rows(blocks, positions)
        is_snp = (sites["effect_allele"].str.len() == 1) & (sites["other_allele"].str.len() <= 1)
        is_indel_record = calls["effect_allele"].str.len() != calls["other_allele"].str.len()
        indels = calls[is_indel_record]
        indels = indels.assign(
            position=indels["position"] - MAX_INDEL_SHIFT_BASES, end=indels["end"] + MAX_INDEL_SHIFT_BASES
        )
        # The anchor base of a deletion is unchanged; its other bases, and those of a substitution, are not.
        spans = calls[calls["end"] > calls["position"]]
        spans = spans.assign(position=spans["position"] + is_indel_record[spans.index])
        is_explicit = np.where(
            is_snp, _has_snp_record(records, sites), _find_covering_rows(indels, positions) >= 0
        )
        is_explicit |= _find_covering_rows(spans, positions) >= 0
        is_called_site = np.isin(positions, calls["position"])
        # Beside a record of another ALT, the scored ALT has no copies.
        is_implicit = ~is_explicit & (self.fills_gaps | ((source_indices >= 0) & ~is_called_site))
        return sites.assign(source_index=source_indices)[is_implicit]

    def _create_fasta_error(self, sites: pd.DataFrame) -> InputError:
        location = (
            "are omitted, as in a variant-only VCF" if self.fills_gaps else "are inside reference blocks"
        )
        return InputError(
            f"{self.path}: {len(sites):,} scored site(s), such as {sites['chromosome'].iloc[0]}:"
            f"{sites['position'].iloc[0]}, {location}, so the file does not give their REF allele. "
            "Set `fasta` to the reference genome of the calls, or `missing_calls` to `impute` if these "
            "genotypes are unknown."
        )

    def _iter_annotated_sites(
        self, implicit: list[tuple[pd.DataFrame, pd.DataFrame]]
    ) -> Iterator[pd.DataFrame]:
        """Add `base`, and whether each allele equals the reference sequence, to each chromosome's sites."""
        fasta_path = str(self.options.fasta)
        with open_fasta(fasta_path) as fasta:
            names = list(fasta.keys())
            names_by_chromosome = dict(zip(self.genome.normalize_chromosomes(names), names, strict=True))
            for records, sites in implicit:
                chromosome = sites["chromosome"].iloc[0]
                if chromosome not in names_by_chromosome:
                    raise InputError(
                        f"{fasta_path} (`fasta`) has no chromosome {chromosome}, which {self.path} has. "
                        "Give the reference genome of the calls."
                    )
                sequence = fasta[names_by_chromosome[chromosome]][:].upper()
                self._validate_sequence(records, sequence)
                yield sites.assign(
                    base=[sequence[position - 1 : position] for position in sites["position"].tolist()],
                    effect_matches=_match_sequence(sequence, sites["position"], sites["effect_allele"]),
                    other_matches=_match_sequence(sequence, sites["position"], sites["other_allele"]),
                )

    def _validate_sequence(self, records: pd.DataFrame, sequence: str) -> None:
        records = records[records["other_allele"] != "N"]
        records = records.iloc[:: 1 + len(records) // 1000]
        matches = _match_sequence(sequence, records["position"], records["other_allele"])
        if matches.sum() < _MIN_FASTA_AGREEMENT * len(records):
            raise InputError(
                f"{self.options.fasta} (`fasta`) has the REF allele of only {matches.sum():,} of "
                f"{len(records):,} records of {self.path} on chromosome {records['chromosome'].iloc[0]}. "
                "Give the reference genome of the calls, in the same build."
            )

    def _assign_alleles(self, sites: pd.DataFrame, scored_count: int) -> pd.DataFrame:
        effect, other, base = sites["effect_allele"], sites["other_allele"], sites["base"]
        effect_matches, other_matches = sites["effect_matches"], sites["other_matches"]
        is_snp, is_single = (
            (effect.str.len() == 1) & (other.str.len() == 1),
            (effect.str.len() == 1) & (other == ""),
        )
        agreeing_count = (is_snp & (effect_matches | other_matches)).sum()
        # One allele is compatible with any base, but in the right build some scored sites have a record.
        has_no_overlap = self.fills_gaps and is_single.sum() >= max(0.99 * scored_count, 100)
        if has_no_overlap or _MIN_INFORMATIVE_SITES <= is_snp.sum() > agreeing_count / _MIN_FASTA_AGREEMENT:
            raise InputError(
                f"The scored positions or alleles do not fit {self.path} and {self.options.fasta} (`fasta`). "
                "Use a scoring file on the forward strand of the same genome build."
            )
        # Both alleles of a deletion match the sequence, so only the file's allele order identifies its REF.
        other_is_reference = (is_snp & other_matches).sum() >= max(
            0.99 * is_snp.sum(), _MIN_INFORMATIVE_SITES
        )
        is_resolved = (other != "") & (
            (effect_matches != other_matches) | (other_matches & other_is_reference)
        )
        is_single &= base.isin(list("ACGT")) & effect.isin(list("ACGT"))
        variants = sites.assign(
            id=".",
            effect_allele=effect.where(other_matches, other).mask(
                is_single, effect.mask(effect_matches, NO_ALLELE_NAME)
            ),
            other_allele=other.where(other_matches, effect).mask(is_single, base),
            info=np.nan,
            allele_index=1,
        )
        variants = variants[is_resolved | is_single]
        return variants.drop_duplicates(["chromosome", "position", "effect_allele", "other_allele"])


def _find_covering_rows(intervals: pd.DataFrame, positions: Integers) -> Integers:
    """Return, for each position, the label of a row whose `position` to `end` contains it, or NO_RECORD."""
    if intervals.empty:
        return np.full(len(positions), NO_RECORD)
    intervals = intervals.sort_values("position", kind="stable")
    ends = intervals["end"].to_numpy()
    max_ends = np.maximum.accumulate(ends)
    furthest_rows = np.maximum.accumulate(np.where(ends == max_ends, np.arange(len(ends)), 0))
    preceding_rows = np.searchsorted(intervals["position"].to_numpy(), positions, "right") - 1
    is_covered = (preceding_rows >= 0) & (max_ends[preceding_rows] >= positions)
    return np.where(is_covered, intervals.index.to_numpy()[furthest_rows[preceding_rows]], NO_RECORD)


def _has_snp_record(records: pd.DataFrame, sites: pd.DataFrame) -> Mask:
    """Return True where a record at the site's position already gives its genotypes."""
    records = records[records["position"].isin(sites["position"]) & (records["other_allele"] != "N")]
    alleles_by_position: dict[int, set[str]] = {}
    for position, alt, ref in records[["position", "effect_allele", "other_allele"]].itertuples(index=False):
        if len(alt) == len(ref) or alt == NO_ALLELE_NAME:
            alleles_by_position.setdefault(position, set()).update((alt[0], ref[0]))
    mask = sites["position"].isin(alleles_by_position).to_numpy(copy=True)
    mask[mask] = [
        NO_ALLELE_NAME in alleles_by_position[position]
        or {effect, other or effect} <= alleles_by_position[position]
        for position, effect, other in sites.loc[
            mask, ["position", "effect_allele", "other_allele"]
        ].itertuples(index=False)
    ]
    return mask


def _match_sequence(sequence: str, positions: pd.Series, alleles: pd.Series) -> Mask:
    pairs = zip(positions.tolist(), alleles.tolist(), strict=True)
    return np.array(
        [bool(allele) and sequence.startswith(allele, position - 1) for position, allele in pairs], bool
    )
