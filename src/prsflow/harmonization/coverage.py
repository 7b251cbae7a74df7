"""Report on a matched file: the per-row match log, the coverage, and the error if the coverage is too low."""

from typing import Literal, NamedTuple, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa

from prsflow.core.diagnostics import Message, create_info, create_warning
from prsflow.core.errors import InputError
from prsflow.domain.results import ResultTables, concat_tables, record_exclusion
from prsflow.harmonization.candidates import PALINDROMIC, SAME_ORDER, SAME_STRAND, MatchStatus
from prsflow.harmonization.matching import Matches
from prsflow.io.external import ExternalFile

COVERAGE_WARNING_THRESHOLD = 0.9
# These are the `step` values of the flow table.
EXCLUSION_REASONS = {
    MatchStatus.NOT_ADDITIVE: "a covariate or a test that is not additive",
    MatchStatus.HAPLOTYPE: "a haplotype or an interaction",
    MatchStatus.NO_EFFECT: "no usable effect or p-value",
    MatchStatus.BAD_ALLELES: "no effect allele, or the same allele twice",
    MatchStatus.NO_LOCATION: "no position and no ID",
    MatchStatus.UNMAPPED: "unmapped by the liftover",
    MatchStatus.NOT_FOUND: "not in the genotypes",
    MatchStatus.ALLELES_DIFFER: "other alleles in the genotypes",
    MatchStatus.SEVERAL_FIT: "fits several variants in the genotypes",
    MatchStatus.STRAND_UNKNOWN: "A/T or C/G on an unknown strand",
    MatchStatus.REPEATED: "repeats an earlier row",
    MatchStatus.CONFLICTING: "given twice with different effects",
    MatchStatus.LOW_SAMPLE_SIZE: "less than half the usual sample size",
    MatchStatus.FREQUENCY_DIFFERS: "allele frequency far from the genotypes'",
    MatchStatus.SD_DIFFERS: "standard error does not fit the genotypes' SD",
    MatchStatus.OPPOSITE_INDEL: "may be the opposite insertion or deletion",
    MatchStatus.AMBIGUOUS_INDEL: "not known to be an insertion or a deletion",
    MatchStatus.NOT_CALLED: "no sample has a call",
}


class Coverage(NamedTuple):
    """A file's variant count, and the matched fraction of it by count and by `coverage_weights`."""

    variant_count: int
    count_fraction: float
    weight_fraction: float

    @property
    def min_fraction(self) -> float:
        return min(self.count_fraction, self.weight_fraction)


def compute_coverage(matches: Matches) -> Coverage:
    is_variant = (matches.status != MatchStatus.NOT_ADDITIVE) & (matches.status != MatchStatus.REPEATED)
    variant_count = int(is_variant.sum())
    total_weight = matches.coverage_weights.sum(where=is_variant, dtype=float)
    matched_weight = matches.coverage_weights.sum(where=matches.status == MatchStatus.MATCHED, dtype=float)
    count_fraction = matches.matched_count / variant_count if variant_count else 1.0
    weight_fraction = matched_weight / total_weight if total_weight else count_fraction
    return Coverage(variant_count, count_fraction, weight_fraction)


def build_match_log(matches: Matches, variant_ids: pd.Series) -> pd.DataFrame:
    """Return one row per row of the file, in file order."""
    candidates = matches.candidates
    is_paired = (matches.status == MatchStatus.MATCHED) | (matches.status >= MatchStatus.STRAND_UNKNOWN)
    is_paired &= matches.status != MatchStatus.UNMAPPED
    status_names = [status.name.lower() for status in MatchStatus]
    columns = {
        "status": pa.DictionaryArray.from_arrays(matches.status.astype(np.int8), status_names),
        "genotype_id": pa.array(variant_ids).take(pa.array(candidates.variant_indices, mask=~is_paired)),
        "swapped": is_paired & ~candidates.has_flags(SAME_ORDER),
        "flipped": is_paired & ~candidates.has_flags(SAME_STRAND),
        "ambiguous": is_paired & candidates.has_flags(PALINDROMIC),
    }
    table = matches.identifiers
    for name, column in columns.items():
        table = table.append_column(name, [column] if isinstance(column, np.ndarray) else column)
    return pd.DataFrame({name: table[name].to_pandas() for name in table.column_names}, copy=False)


def describe_format(file: ExternalFile) -> Message:
    return Message(
        "{file_name} is read as {file_format}, with the effect allele in '{effect_allele_column}' "
        "(other columns: {other_columns}).",
        file_name=file.path.name,
        file_format=file.file_format,
        effect_allele_column=file.columns["effect_allele"],
        other_columns=[
            f"{role} = '{name}'" for role, name in file.columns.items() if role != "effect_allele"
        ],
    )


def summarize_matches(matches: Matches, kind: Literal["weights", "sumstats"]) -> ResultTables:
    """Return the `coverage` and `flow` tables and the diagnostics. The caller sets the `score` label."""
    file, coverage = matches.file, compute_coverage(matches)
    coverage_row = {
        "score": "",
        "kind": kind,
        "file_format": file.file_format,
        "effect_allele": file.columns["effect_allele"],
        "variants": coverage.variant_count,
        "matched": matches.matched_count,
        "count_share": coverage.count_fraction,
        "weight_share": coverage.weight_fraction,
    }
    remaining_count = len(matches.status)
    flow = [record_exclusion("variants", f"in {file.path.name}", 0, remaining_count)]
    for reason, excluded_count in _count_exclusions(matches).items():
        remaining_count -= excluded_count
        flow.append(record_exclusion("variants", reason, excluded_count, remaining_count))
    is_low = kind == "weights" and coverage.min_fraction < COVERAGE_WARNING_THRESHOLD
    summary = (create_warning if is_low else create_info)(
        "variant_coverage",
        "{format_description} {matched_count:,} of its {variant_count:,} variants are used "
        "({count_fraction:.1%} by count, {weight_fraction:.1%} by weight).",
        format_description=describe_format(file),
        matched_count=matches.matched_count,
        **coverage._asdict(),
    )
    coverage_table = ResultTables(coverage=pd.DataFrame([coverage_row]))
    return concat_tables([coverage_table, *flow, summary, *matches.diagnostics])


def raise_low_coverage(matches: Matches, description: str) -> NoReturn:
    """Raise an `InputError` with `description`, the exclusion counts, and the most likely cause."""
    exclusions = sorted(_count_exclusions(matches).items(), key=lambda exclusion: -exclusion[1])
    reasons = "; ".join(f"{reason}: {count:,}" for reason, count in exclusions)
    raise InputError(
        f"{matches.file.path}: {description} Excluded rows: {reasons or 'none'}.{_suggest_fix(matches)}"
    )


def _count_exclusions(matches: Matches) -> dict[str, int]:
    return {
        reason: count
        for status, reason in EXCLUSION_REASONS.items()
        if (count := int(np.count_nonzero(matches.status == status)))
    }


def _suggest_fix(matches: Matches) -> str:
    build_fix = "Set `chains` to a chain file for the liftover, or use a file in the genotypes' build."
    if matches.build_mismatch:
        evidence = matches.build_mismatch.render()
        return f" The genome builds differ: {evidence}, and too few IDs match. {build_fix}"
    threshold_fix = (
        " To proceed with the matched variants, lower `min_coverage`." if matches.matched_count else ""
    )
    is_absent = matches.status == MatchStatus.NOT_FOUND
    if is_absent.mean() <= 0.5:
        is_excluded = ~np.isin(
            matches.status, [MatchStatus.MATCHED, MatchStatus.REPEATED, MatchStatus.NOT_ADDITIVE]
        )
        if not is_excluded.any():
            return ""
        row_index = int(np.where(is_excluded, matches.coverage_weights, -1).argmax())
        return f" The largest excluded weight is that of {_describe_row(matches, row_index)}.{threshold_fix}"
    row_index = int(is_absent.argmax())
    if (
        matches.identifiers["position"][row_index].as_py()
        or ":" in matches.identifiers["id"][row_index].as_py()
    ):
        file_build = f" (the file's is {matches.file.genome_build})" if matches.file.genome_build else ""
        cause = f"Either the genome builds differ{file_build}, or the variant sets do. {build_fix}"
    else:
        cause = "If the genotypes have no rsIDs, use a file with positions, such as a harmonised one."
    example = _describe_row(matches, row_index)
    return f" Most rows, such as {example}, are not in the genotypes. {cause}{threshold_fix}"


def _describe_row(matches: Matches, row_index: int) -> str:
    row = matches.identifiers.slice(row_index, 1).to_pylist()[0]
    locus = f"{row['chromosome']}:{row['position']}" if row["position"] else ""
    return (" at ".join(filter(None, [row["id"], locus])) or row["effect_allele"])[:80]
