"""Infer the roles of the sample tables' columns from their names and values."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from prsflow.core.errors import InputError
from prsflow.domain.results import ValidationReport
from prsflow.io.phenotypes.columns import (
    CONVENTIONAL_CODES,
    Factor,
    TextColumn,
    apply_missing_values,
    find_suspect_codes,
    parse_factor,
    parse_measurements,
    parse_sets,
    parse_status,
)
from prsflow.io.phenotypes.covariates import is_category_code, is_numeric_column, parse_covariate
from prsflow.io.phenotypes.ids import FAMILY_ID_NAMES, ID_NAMES, find_column
from prsflow.io.tables.cells import mask_missing, to_string_array
from prsflow.io.tables.dialect import TableDialect
from prsflow.io.tables.reading import read_columns
from prsflow.io.tables.text import normalize_column_name
from prsflow.stats.outcome_families import BINARY, QUANTITATIVE, SURVIVAL, OutcomeFamily

MAX_COLUMNS = 60
MAX_INFERRED_TRAITS = 10
MIN_CASES = 10
# Each pattern is searched in the normalised column name.
SCORE_PATTERN = r"(^|_)(prs|pgs|grs|polygenic)|^score\d*(_avg|_sum)?$"
COVARIATE_PATTERN = (
    r"^(age|age_?(2|sq|squared|years|yrs|baseline|at_(baseline|recruitment|entry|assessment))|baseline_age"
    r"|(genetic_|reported_)?(sex|gender)|(is_)?(fe)?male|birth_year|year_of_birth|yob)$"
    r"|(^|_)(centre|center|site|batch|array|chip|cohort)$"
)
PC_PATTERN = r"^(genetic_)?pc_?\d+$"
GROUP_PATTERN = r"(^|_)(ancestry|ethnicity|race|pop|population|super_?pop|super_population)(_group)?$"
SPLIT_PATTERN = r"^(set|split|subset|partition)$"
TIME_PATTERN = r"(^|_)(years|yrs|months|days|time|follow_?up|fu|tte)(_to)?(_|$)|time$"
EVENT_PATTERN = r"(^|_)(event|status|incident)(_|$)"
COMPETING_PATTERN = r"(^|_)(death|died|dead|competing)(_|$)"
METADATA_PATTERN = r"^(pat|mat|[psu]id|father|mother|missing|unnamed.*|index|row|year)$|_(id|ct|date)$"


@dataclass
class ColumnRoles:
    """Column names by role, and the settings of each trait."""

    covariates: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    pcs: list[str] = field(default_factory=list)
    scores: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    traits: dict[str, dict[str, Any]] = field(default_factory=dict)
    missing_values: list[int] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)


def infer_column_roles(dialects: Mapping[Path, TableDialect], id_column: str | None) -> ColumnRoles:
    """Assign a role only to a column that the parser for that role accepts."""
    columns, skipped_names = _read_candidates(dialects, id_column)
    roles = ColumnRoles(missing_values=_infer_missing_values(columns.values()))
    valid_columns = []
    for column in columns.values():
        with suppress(InputError):
            masked_column = apply_missing_values(
                column, list(map(str, roles.missing_values)), ValidationReport()
            )
            valid_columns.append(
                replace(masked_column, missing_values=None)
            )  # Other suspect codes are errors.
    trait_candidates = [column for column in valid_columns if not _assign_role(column, roles)]
    roles.traits = dict(list(_infer_traits(trait_candidates).items())[:MAX_INFERRED_TRAITS])
    used_names = {*roles.covariates, *roles.pcs, *roles.scores, *roles.groups, *roles.splits}
    for name, trait in roles.traits.items():
        used_names |= {trait.get("column", name), trait.get("time", ""), trait.get("competing", "")}
    roles.unused = [name for name in (*columns, *skipped_names) if name not in used_names]
    return roles


def _infer_missing_values(columns: Iterable[TextColumn]) -> list[int]:
    """Return the negative suspect codes. A positive one, such as 99, could be data in another column."""
    codes: set[int] = set()
    for column in columns:
        if not _match_name(TIME_PATTERN, column.name):  # A negative time is a prevalent case.
            with suppress(InputError):
                codes.update(int(code) for code in find_suspect_codes(column.to_numbers()) if code < 0)
    return sorted(codes, reverse=True) if codes.difference(CONVENTIONAL_CODES) else []


def _match_name(pattern: str, name: str) -> bool:
    return re.search(pattern, normalize_column_name(name)) is not None


def _read_candidates(
    dialects: Mapping[Path, TableDialect], id_column: str | None
) -> tuple[dict[str, TextColumn], list[str]]:
    """Read the first `MAX_COLUMNS` and those whose name implies a role. Also return the skipped names."""
    columns: dict[str, TextColumn] = {}
    skipped_names = []
    for path, dialect in dialects.items():
        ignored_names = {"", *map(normalize_column_name, columns), normalize_column_name(id_column or "")}
        normalized_names = list(map(normalize_column_name, dialect.column_names))
        names = [
            name
            for name in dialect.column_names
            if normalize_column_name(name) not in ignored_names
            and not find_column([name], (*ID_NAMES, *FAMILY_ID_NAMES))
        ]
        role_names = [
            name
            for name in names
            if _match_name("|".join([SCORE_PATTERN, COVARIATE_PATTERN, GROUP_PATTERN, SPLIT_PATTERN]), name)
        ]
        selected_names = list(dict.fromkeys([*names[:MAX_COLUMNS], *role_names[:MAX_COLUMNS]]))
        selected_names = [
            name
            for name in selected_names
            if normalized_names.count(normalize_column_name(name)) == 1 and name.isprintable()
        ]
        table = read_columns(path, dialect, selected_names or dialect.column_names[-1:])
        columns |= {
            name: TextColumn(
                name, str(path), mask_missing(to_string_array(table[name])), dialect.decimal_mark
            )
            for name in selected_names
        }
        skipped_names += [name for name in names if name not in columns]
    return columns, skipped_names


def _assign_role(column: TextColumn, roles: ColumnRoles) -> bool:
    """Assign the role that the name implies, if the values are valid. Return False if it implies none."""
    name = column.name
    is_complete = column.cells.null_count < 0.2 * len(column.cells)
    with suppress(InputError):
        if _match_name(SCORE_PATTERN, name) and _count_distinct_values(column) > 2:
            roles.scores.append(name)
        elif _match_name(PC_PATTERN, name) and is_complete and _count_distinct_values(column) > 2:
            roles.pcs.append(name)
        elif _match_name(COVARIATE_PATTERN, name) and is_complete:
            covariate = parse_covariate(column, False, ValidationReport())
            roles.covariates.append(name)
            if not isinstance(covariate, Factor) and is_category_code(name, covariate):
                roles.categorical.append(name)
        elif (
            _match_name(GROUP_PATTERN, name)
            and 2 <= len(parse_factor(column, ValidationReport(), merge_equivalent=True).levels) <= 12
        ):
            roles.groups.append(name)
        elif _match_name(SPLIT_PATTERN, name):
            parse_sets(column, ValidationReport())
            roles.splits.append(name)
    return _match_name(
        "|".join(
            [SCORE_PATTERN, PC_PATTERN, COVARIATE_PATTERN, GROUP_PATTERN, SPLIT_PATTERN, METADATA_PATTERN]
        ),
        name,
    )


def _count_distinct_values(column: TextColumn) -> int:
    values = parse_measurements(
        column, ValidationReport(), allow_negative=_match_name(TIME_PATTERN, column.name)
    )
    return len(np.unique(values[~np.isnan(values)]))


def _infer_family(column: TextColumn) -> OutcomeFamily | None:
    with suppress(InputError):
        status, _ = parse_status(column, "")
        return BINARY if min((status == 0).sum(), (status == 1).sum()) >= MIN_CASES else None
    with suppress(InputError):
        return QUANTITATIVE if is_numeric_column(column) and _count_distinct_values(column) > 10 else None
    return None


def _infer_traits(columns: Sequence[TextColumn]) -> dict[str, dict[str, Any]]:
    families = {column.name: family for column in columns if (family := _infer_family(column))}
    traits: dict[str, dict[str, Any]] = {name: {"type": family.name} for name, family in families.items()}
    for time_column in (column for column in columns if families.get(column.name) == QUANTITATIVE):
        status_names = [name for name, trait in traits.items() if trait["type"] == BINARY.name]
        if _match_name(TIME_PATTERN, time_column.name) and (
            settings := _infer_survival_settings(time_column, status_names)
        ):
            for name in (time_column.name, settings.get("competing")):
                traits.pop(name or "", None)
            traits[settings["column"]] = settings
    names = [_get_trait_stem(name) if "time" in trait else name for name, trait in traits.items()]
    normalized_names = [normalize_column_name(name) for name in names]
    return {
        name if name and normalized_names.count(normalize_column_name(name)) == 1 else column: trait
        for name, (column, trait) in zip(names, traits.items(), strict=True)
    }


def _get_trait_stem(name: str) -> str:
    """Return `cad` for cad_event, cad_years, time_to_cad and cad_death."""
    return re.sub(
        "|".join([TIME_PATTERN, EVENT_PATTERN, COMPETING_PATTERN]), "_", normalize_column_name(name)
    ).strip("_")


def _infer_survival_settings(time_column: TextColumn, status_names: Sequence[str]) -> dict[str, Any] | None:
    related_names = [
        name for name in status_names if _get_trait_stem(name) == _get_trait_stem(time_column.name)
    ]
    event_names = [
        name for name in related_names if not _match_name(COMPETING_PATTERN, name)
    ] or related_names
    if len(event_names) != 1:
        return None
    settings: dict[str, Any] = {"type": SURVIVAL.name, "column": event_names[0], "time": time_column.name}
    if competing_names := [name for name in related_names if name not in event_names]:
        settings["competing"] = competing_names[0]
    if (parse_measurements(time_column, ValidationReport(), allow_negative=True) < 0).any():
        settings["exclude_prevalent"] = True
    return settings
