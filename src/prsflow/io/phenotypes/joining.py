"""Determine the cohort's samples, and join the sample tables to them by ID."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from prsflow.core.arrays import Integers
from prsflow.core.diagnostics import SampleCount, create_info
from prsflow.core.errors import InputError
from prsflow.domain.results import ValidationReport, record_exclusion
from prsflow.domain.settings import SampleFilter
from prsflow.io.genotypes.samples import find_first_family_member
from prsflow.io.phenotypes.columns import TextColumn
from prsflow.io.phenotypes.files import SampleFile
from prsflow.io.phenotypes.ids import (
    NOT_IN_TABLES,
    NOT_KEPT,
    REFORMATTED_ID_HINT,
    REMOVED,
    WITHDRAWN,
    explain_id_mismatch,
    find_reformatted_id,
    format_examples,
    get_exclusion_reasons,
    match_ids,
    read_ids,
)
from prsflow.io.tables.cells import mask_missing, parse_numbers, to_string_array

GENOTYPES_LABEL = "The genotype file"
SUMMARY_WORDS = ("total", "totals", "grand total", "sum", "mean", "average", "median", "count")


@dataclass(frozen=True)
class SampleIndex:
    """The cohort. `file_rows` pairs each file with every sample's row, null if absent or excluded."""

    samples: pd.DataFrame
    exclusion_reasons: np.ndarray
    file_rows: list[tuple[SampleFile, pa.Array]]

    def join_column(self, name: str) -> TextColumn | None:
        """Return a column in cohort order, coalesced over the files that have it. A conflict is an error."""
        columns = [
            TextColumn(
                name,
                sample_file.label,
                mask_missing(sample_file.columns[name].take(row_indices)),
                sample_file.decimal_mark,
            )
            for sample_file, row_indices in self.file_rows
            if name in sample_file.columns
        ]
        if not columns:
            return None
        joined = columns[0]
        for column in columns[1:]:
            self._validate_agreement(joined, column)
            joined = TextColumn(
                name, f"{joined.location} and {column.location}", pc.coalesce(joined.cells, column.cells)
            )
        marks = {column.decimal_mark for column in columns}
        decimal_mark = marks.pop() if len(marks) == 1 else None
        return TextColumn(name, f"{joined.location}, column '{name}'", joined.cells, decimal_mark)

    def _validate_agreement(self, first: TextColumn, second: TextColumn) -> None:
        conflict_indices = np.flatnonzero(pc.not_equal(first.cells, second.cells).fill_null(False))
        with suppress(InputError):  # Numbers are compared by value, so 54 equals 54.0.
            numbers = [
                parse_numbers(column.cells.take(conflict_indices), "", column.decimal_mark)
                for column in (first, second)
            ]
            conflict_indices = conflict_indices[numbers[0] != numbers[1]]
        if len(conflict_indices):
            sample_index = int(conflict_indices[0])
            raise InputError(
                f"{first.location} and {second.location} disagree on '{first.name}' "
                f"(n = {len(conflict_indices):,}): "
                f"'{self.samples['IID'].iloc[sample_index]}' has '{first.cells[sample_index]}' and "
                f"'{second.cells[sample_index]}'. Rename or remove the column in one of them."
            )

    def compute_declared_families(self) -> Integers:
        """Label the connected components of samples that share an FID in the genotypes or in any table."""
        fids = [
            sample_file.family_ids.take(row_indices)
            for sample_file, row_indices in self.file_rows
            if sample_file.family_ids
        ]
        root_indices = [
            find_first_family_member(column) for column in (to_string_array(self.samples["FID"]), *fids)
        ]
        labels = np.arange(len(self.samples))
        while True:  # Propagate the minimum label until convergence.
            previous_labels = labels
            for roots in root_indices:
                minimum_labels = labels.copy()
                np.minimum.at(minimum_labels, roots, labels)
                labels = minimum_labels[roots]
            labels = labels[labels]
            if np.array_equal(labels, previous_labels):
                return pd.factorize(labels)[0]


def build_sample_index(
    sample_filter: SampleFilter,
    samples: pd.DataFrame | None,
    sample_files: Sequence[SampleFile],
    report: ValidationReport,
) -> SampleIndex:
    """Index the genotyped `samples` or, if None, the samples of the tables in order of appearance."""
    for sample_file in sample_files:
        _validate_rows(sample_file, samples is None, report)
    initial_step = "in the sample tables" if samples is None else "genotyped"
    if samples is not None:
        sample_files = [
            _match_id_format(to_string_array(samples["IID"]), sample_file, report)
            for sample_file in sample_files
        ]
    sample_files = [
        sample_file
        for sample_file in sample_files
        if _validate_id_overlap(sample_file, sample_files, samples, report)
    ]
    samples = _collect_samples(sample_files, report) if samples is None else samples
    iids = to_string_array(samples["IID"])
    exclusion_reasons = np.full(len(iids), "", dtype=object)
    with report.collect_errors():
        exclusion_reasons = get_exclusion_reasons(sample_filter, iids)
        _validate_id_lists(sample_filter, iids, exclusion_reasons, sample_files, report)
    included_mask = exclusion_reasons == ""
    for label, ids in [
        (GENOTYPES_LABEL, iids),
        *((sample_file.label, sample_file.ids) for sample_file in sample_files),
    ]:
        _validate_unique_ids(label, ids, iids.filter(included_mask), report)
    row_indices = [
        pc.if_else(included_mask, pc.index_in(iids, sample_file.ids), None) for sample_file in sample_files
    ]
    if sample_files:
        exclusion_reasons[included_mask & np.asarray(pc.coalesce(*row_indices).is_null())] = NOT_IN_TABLES
    _record_exclusions(exclusion_reasons, initial_step, report)
    return SampleIndex(
        samples[["FID", "IID"]].reset_index(drop=True),
        exclusion_reasons,
        list(zip(sample_files, row_indices, strict=True)),
    )


def _match_id_format(
    genotyped_ids: pa.Array, sample_file: SampleFile, report: ValidationReport
) -> SampleFile:
    """Rewrite the IDs as FID_IID if only that form matches: PLINK writes it into VCF and BGEN files."""
    if match_ids(sample_file.ids, genotyped_ids).any():
        return sample_file
    zeros = pa.repeat("0", len(sample_file.ids))
    for fids in filter(None, (sample_file.family_ids, sample_file.ids, zeros)):
        ids = pc.binary_join_element_wise(fids, sample_file.ids, "_")
        if match_ids(ids, genotyped_ids).any():
            template = "The samples in {path} are matched to the genotypes by FID_IID."
            report.add_diagnostic(create_info("matched_by_fid_iid", template, path=sample_file.label))
            return replace(sample_file, ids=ids)
    return sample_file


def _collect_samples(sample_files: Sequence[SampleFile], report: ValidationReport) -> pd.DataFrame:
    if not sample_files:
        report.raise_errors()
        raise InputError("The study has no samples. Set `genotypes`, `samples` or both.")
    iids = _collect_ids(sample_files)
    fids = [
        sample_file.family_ids.take(pc.index_in(iids, sample_file.ids))
        for sample_file in sample_files
        if sample_file.family_ids
    ]
    return pa.table({"FID": pc.coalesce(*fids, pa.repeat("0", len(iids))), "IID": iids}).to_pandas()


def _collect_ids(sample_files: Sequence[SampleFile]) -> pa.Array:
    ids = pc.unique(pa.concat_arrays([sample_file.ids for sample_file in sample_files]))
    return ids.filter(pc.not_equal(ids, ""))


def _validate_rows(sample_file: SampleFile, defines_cohort: bool, report: ValidationReport) -> None:
    location = f"{sample_file.label}, column '{sample_file.id_name}'"
    if blank_count := pc.equal(sample_file.ids, "").true_count:
        report.errors.append(
            f"{location}: row {pc.index(sample_file.ids, '').as_py() + 1:,} below the header "
            f"has values but no ID ({blank_count:,} in all). Fill in the IDs, or remove those rows."
        )
    summary_labels = [
        cell for cell in sample_file.ids[-5:].to_pylist() if cell.casefold().strip(":") in SUMMARY_WORDS
    ]
    if defines_cohort and summary_labels:
        report.errors.append(
            f"{location}: the row '{summary_labels[0]}' would be read as a sample. Remove it."
        )


def _validate_id_overlap(
    sample_file: SampleFile,
    sample_files: Sequence[SampleFile],
    samples: pd.DataFrame | None,
    report: ValidationReport,
) -> bool:
    """Return True if `sample_file` can be joined to the genotyped `samples`, or else to preceding files."""
    if samples is not None:
        label, other_ids = "the genotype file", to_string_array(samples["IID"])
    elif preceding_files := sample_files[: [other.label for other in sample_files].index(sample_file.label)]:
        label, other_ids = (
            " and ".join(other.label for other in preceding_files),
            _collect_ids(preceding_files),
        )
        if any(other.columns.keys() == sample_file.columns.keys() for other in preceding_files):
            return True  # More samples with the same columns, such as controls after cases.
    else:
        return True
    matched_count = int(match_ids(sample_file.ids, other_ids).sum())
    if not matched_count:
        report.errors.append(
            f"{sample_file.label} shares no ID with {label}. Its column '{sample_file.id_name}' has "
            f"{format_examples(sample_file.ids)}; the other file has {format_examples(other_ids)}. "
            + explain_id_mismatch(sample_file.ids, other_ids)
        )
    elif matched_count < len(sample_file.ids):
        _report_unmatched_ids(sample_file, matched_count, other_ids, label, report)
    return matched_count > 0


def _report_unmatched_ids(
    sample_file: SampleFile, matched_count: int, other_ids: pa.Array, label: str, report: ValidationReport
) -> None:
    if pair := find_reformatted_id(sample_file.ids, other_ids):
        report.errors.append(
            f"{sample_file.label} has '{pair[0]}' where {label} has '{pair[1]}'. {REFORMATTED_ID_HINT}"
        )
    report.add_diagnostic(
        create_info(
            "unmatched_samples",
            "Of {total_count:,} samples in {path}, {unmatched_count:,} are not in {other}.",
            path=sample_file.label,
            other=label,
            total_count=SampleCount(len(sample_file.ids)),
            unmatched_count=SampleCount(len(sample_file.ids) - matched_count),
        )
    )


def _validate_unique_ids(label: str, ids: pa.Array, included_ids: pa.Array, report: ValidationReport) -> None:
    """Report duplicates among `included_ids` only, so that `remove` can resolve an ambiguous ID."""
    value_counts = pc.value_counts(ids)
    duplicate_ids = value_counts.field("values").filter(pc.greater(value_counts.field("counts"), 1))
    if duplicate_ids := duplicate_ids.filter(match_ids(duplicate_ids, included_ids)):
        report.errors.append(
            f"{label} has duplicate IDs ({len(duplicate_ids):,} in all): {format_examples(duplicate_ids)}. "
            "Each sample needs one row and an ID that is unique across families. "
            "Correct them, or list them in `remove`."
        )


def _validate_id_lists(
    sample_filter: SampleFilter,
    iids: pa.Array,
    exclusion_reasons: np.ndarray,
    sample_files: Sequence[SampleFile],
    report: ValidationReport,
) -> None:
    if sample_filter.remove and not (exclusion_reasons == REMOVED).any():
        all_ids = pa.concat_arrays([iids, *(sample_file.ids for sample_file in sample_files)])
        ids = to_string_array(sorted(read_ids(sample_filter.remove, sample_filter.id_column, all_ids)))
        if not any(match_ids(ids, sample_file.ids).any() for sample_file in sample_files):
            raise InputError(
                f"{sample_filter.remove} (`remove`) matches no sample, so withdrawn samples could remain. "
                f"It has {format_examples(ids)}; the cohort has {format_examples(iids)}. "
                f"{explain_id_mismatch(ids, iids)} "
                "If no sample remains to be removed, delete the `remove` setting."
            )
        template = "No sample in the cohort is listed in {path}."
        report.add_diagnostic(create_info("remove_list_unmatched", template, path=sample_filter.remove))
    if sample_filter.keep and (exclusion_reasons != "").all() and (exclusion_reasons == NOT_KEPT).any():
        ids = to_string_array(sorted(read_ids(sample_filter.keep, sample_filter.id_column, iids)))
        raise InputError(
            f"{sample_filter.keep} (`keep`) excludes every sample. It has {format_examples(ids)}; "
            f"the cohort has {format_examples(iids)}. {explain_id_mismatch(ids, iids)}"
        )


def _record_exclusions(exclusion_reasons: np.ndarray, initial_step: str, report: ValidationReport) -> None:
    remaining_count = len(exclusion_reasons)
    report.add_tables(record_exclusion("people", initial_step, 0, remaining_count))
    for reason in (REMOVED, WITHDRAWN, NOT_KEPT, NOT_IN_TABLES):
        if excluded_count := int((exclusion_reasons == reason).sum()):
            remaining_count -= excluded_count
            report.add_tables(record_exclusion("people", reason, excluded_count, remaining_count))
    if not remaining_count:
        report.errors.append("No sample remains after `keep`, `remove` and the join by ID. Check the lists.")
        report.raise_errors()
