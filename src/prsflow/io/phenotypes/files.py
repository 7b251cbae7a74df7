"""Read the IDs and the required columns of each sample table, as text."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from prsflow.core.errors import InputError, suggest_name
from prsflow.domain.results import ValidationReport
from prsflow.domain.settings import PhenotypeSettings
from prsflow.io.phenotypes.covariates import get_term_columns
from prsflow.io.phenotypes.ids import (
    FAMILY_ID_NAMES,
    find_column,
    find_id_column,
    format_examples,
    is_id_name,
)
from prsflow.io.tables.cells import to_string_array
from prsflow.io.tables.dialect import TableDialect, detect_dialect
from prsflow.io.tables.reading import read_columns
from prsflow.io.tables.text import normalize_column_name

FRAME_LABEL = "The data frame"
TRAIT_COLUMN_KEYS = ("time", "entry", "competing", "strata", "sample_weights", "baseline_risk")


@dataclass(frozen=True)
class SampleFile:
    """One table as text. `columns` is keyed by config name. Without `id_name`, the IDs are row numbers."""

    label: str
    id_name: str | None
    ids: pa.Array
    family_ids: pa.Array | None
    columns: dict[str, pa.Array]
    decimal_mark: str | None


def get_required_columns(settings: PhenotypeSettings, available_names: Collection[str]) -> dict[str, str]:
    """Return each column that `settings` names, with the config key that first names it.

    A covariate such as `age^2` stands for its operands, unless it is one of `available_names`.
    """
    references: list[tuple[str | None, str]] = []
    for name, trait in settings.traits.items():
        references.append((trait.column or name, f"traits.{name}"))
        references += [(getattr(trait, key), f"traits.{name}.{key}") for key in TRAIT_COLUMN_KEYS]
        config_key = "covariates" if trait.covariates is None else f"traits.{name}.covariates"
        references += [
            (column, config_key)
            for covariate in settings.get_covariates(name)
            for column in get_term_columns(covariate, available_names)
        ]
    references += [(column, f"scores.{name}") for name, column in settings.score_columns.items()]
    references += [(group, "groups") for group in settings.groups] + [(settings.split_column, "split.column")]
    config_keys: dict[str, str] = {}
    for column, config_key in references:
        if column:
            config_keys.setdefault(column, config_key)
    return config_keys


def read_sample_files(settings: PhenotypeSettings, report: ValidationReport) -> list[SampleFile]:
    """Return the readable tables, and add the errors of the others to `report`."""
    required_names = set(map(normalize_column_name, get_required_columns(settings, ())))
    dialects: dict[str, TableDialect] = {}
    for path in settings.samples:
        with report.collect_errors():
            dialects[path] = detect_dialect(
                path,
                lambda name: (
                    normalize_column_name(name) in required_names
                    or is_id_name(name, settings.sample_filter.id_column)
                ),
            )
    headers = {path: dialect.column_names for path, dialect in dialects.items()}
    if len(dialects) == len(set(settings.samples)):
        _validate_column_names(settings, headers, report)
    sample_files = []
    for path, dialect in dialects.items():
        with report.collect_errors():
            selection = _select_columns(path, settings, headers)
            table = read_columns(path, dialect, selection.names)
            sample_files.append(
                selection.to_sample_file(
                    {name: to_string_array(table[name]) for name in selection.names}, dialect.decimal_mark
                )
            )
    return sample_files


def flatten_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with string column names, and with its named index levels, such as IID, as columns."""
    if not isinstance(frame, pd.DataFrame):
        raise InputError(
            f"The sample table must be a pandas DataFrame, not a {type(frame).__name__}. "
            "Create one with `pandas.DataFrame` or `pandas.read_csv`."
        )
    frame = frame.set_axis([str(name) for name in frame.columns], axis="columns")
    for level, name in enumerate(frame.index.names):
        if name is not None and str(name) not in frame.columns:
            frame[str(name)] = frame.index.get_level_values(level)
    return frame


def convert_frame(
    frame: pd.DataFrame, settings: PhenotypeSettings, report: ValidationReport
) -> list[SampleFile]:
    headers = {FRAME_LABEL: list(frame.columns)}
    _validate_column_names(settings, headers, report)
    with report.collect_errors():
        selection = _select_columns(FRAME_LABEL, settings, headers)
        return [
            selection.to_sample_file({name: _convert_to_text(frame[name]) for name in selection.names}, ".")
        ]
    return []


def _convert_to_text(column: pd.Series) -> pa.Array:
    """Convert without loss: Arrow formats a float as the shortest text that round-trips."""
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if pd.api.types.is_float_dtype(column):
        column = column.astype("float64")
    elif column.dtype.kind not in "biu":
        column = column.astype("str")
    return pc.utf8_trim_whitespace(to_string_array(column).fill_null(""))


@dataclass(frozen=True)
class _ColumnSelection:
    """The columns to read from one table. `headers` maps names in the config to names in the table."""

    label: str
    id_name: str | None
    family_name: str | None
    headers: dict[str, str]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self.id_name, self.family_name, *self.headers.values()])))

    def to_sample_file(self, cells: dict[str, pa.Array], decimal_mark: str | None) -> SampleFile:
        row_count = len(cells[self.names[0]])
        if not row_count:
            raise InputError(f"{self.label} has a header but no rows. Check that it is not truncated.")
        return SampleFile(
            label=self.label,
            id_name=self.id_name,
            ids=cells[self.id_name] if self.id_name else to_string_array(np.arange(1, row_count + 1)),
            family_ids=cells[self.family_name] if self.family_name else None,
            columns={name: cells[header] for name, header in self.headers.items()},
            decimal_mark=decimal_mark,
        )


def _select_columns(
    label: str, settings: PhenotypeSettings, headers: Mapping[str, Sequence[str]]
) -> _ColumnSelection:
    names = headers[label]
    matched_headers = {}
    for name in get_required_columns(
        settings, [name for table_names in headers.values() for name in table_names]
    ):
        is_exact = any(name in table_names for table_names in headers.values())
        candidates = [
            header
            for header in names
            if (header == name if is_exact else normalize_column_name(header) == normalize_column_name(name))
        ]
        if len(candidates) > 1:
            raise InputError(f"{label} has {len(candidates)} columns named '{name}'. Rename or remove one.")
        if candidates:
            matched_headers[name] = candidates[0]
    selection = _ColumnSelection(
        label,
        find_id_column(names, settings.sample_filter.id_column),
        find_column(names, FAMILY_ID_NAMES),
        matched_headers,
    )
    needs_ids = (
        settings.has_genotypes
        or len(headers) > 1
        or settings.sample_filter.paths
        or settings.has_overlap_lists
    )
    if not selection.id_name and needs_ids:
        raise InputError(
            f"{label} has no column of IDs among {format_examples(names, 8)}. "
            "Name it with `id_column`, or give the table a header line with IID in it."
        )
    if not selection.names:
        raise InputError(
            f"{label} has none of the columns that the study needs. Check its header line. "
            "Only the first data sheet of a workbook is read."
        )
    return selection


def _validate_column_names(
    settings: PhenotypeSettings, headers: Mapping[str, Sequence[str]], report: ValidationReport
) -> None:
    available_names = list(dict.fromkeys(name for names in headers.values() for name in names))
    normalized_names = set(map(normalize_column_name, available_names))
    references = {
        **dict.fromkeys(settings.categorical, "categorical"),
        **get_required_columns(settings, available_names),
    }
    if id_column := settings.sample_filter.id_column:
        references[id_column] = "id_column"
    for name, config_key in references.items():
        if not headers:
            report.errors.append(f"`{config_key}` needs the column '{name}'. Name its table under `samples`.")
        elif normalize_column_name(name) not in normalized_names:
            hint = (
                suggest_name(name, available_names)
                or f" The columns are {format_examples(available_names, 12)}."
            )
            report.errors.append(
                f"{', '.join(headers)}: no column '{name}', which `{config_key}` names.{hint}"
            )
