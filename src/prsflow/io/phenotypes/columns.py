"""Parse a text column as measurements, a score, case status, a factor or set labels."""

import unicodedata
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prsflow.core.arrays import Floats, Integers
from prsflow.core.diagnostics import Message, SampleCount, create_info, create_warning
from prsflow.core.errors import InputError
from prsflow.domain.results import ValidationReport
from prsflow.domain.traits import DISCOVERY, TARGET, TUNING
from prsflow.io.phenotypes.ids import format_examples
from prsflow.io.tables.cells import (
    MISSING_NUMBER_TOKENS,
    is_number,
    mask_missing,
    match_pattern,
    parse_numbers,
)
from prsflow.io.tables.text import normalize_column_name

SPREADSHEET_ERROR_PATTERN = (
    r"^(#(VALUE!|DIV/0!|REF!|NAME\?|NUM!|SPILL!|CALC!|WERT!|BEZUG!|ZAHL!|#{3,})|Err:5\d\d)$"
)
CASE_WORDS = ("true", "t", "yes", "y", "case", "cases", "affected", "event", "dead", "died", "deceased")
CONTROL_WORDS = ("false", "f", "no", "n", "control", "controls", "ctrl", "unaffected", "censored", "alive")
SET_ALIASES = {
    **dict.fromkeys(("discovery", "train", "training", "base"), DISCOVERY),
    **dict.fromkeys(("tuning", "tune"), TUNING),
    **dict.fromkeys(("target", "test", "testing", "evaluation", "holdout", "heldout"), TARGET),
    **dict.fromkeys(("leftout", "none", "exclude", "excluded", ""), ""),
}
VALIDATION_ALIASES = ("validation", "validate", "valid", "val")
MISSING_CODE_TEMPLATE = "In '{column}', {value} is read as missing (n = {sample_count:,})."
OUTLIER_DISTANCE = 8  # In interdecile ranges: about 20 SD of a normal score.

CONVENTIONAL_CODES = (-9, -99, -999, -9999)
"""Read as missing without a declaration, where they are isolated."""
NEGATIVE_CODES = (
    *range(-11, 0),
    *(-13, -17, -21, -23, -27, -121, -313, -818),  # UK Biobank
    *(-66, -77, -88, -97, -98, -99, -777, -888, -997, -998, -999, -7777, -8888, -9999, -99999, -999999),
)
POSITIVE_CODES = (
    *(9, 77, 88, 97, 98, 99, 99.9, 99.99, 777, 888, 996, 997, 998, 999, 999.9, 999.99),
    *(7777, 8888, 9997, 9998, 9999, 77777, 88888, 99999, 999999, 9999999),
)
MIN_TIE_COUNT = 3


@dataclass(frozen=True)
class TextColumn:
    """One text cell per sample, null where missing. `location` names the files and the column in errors.

    `missing_values` is the setting: None if no codes are declared.
    """

    name: str
    location: str
    cells: pa.Array
    decimal_mark: str | None = None
    missing_values: list[str] | None = None

    @property
    def conventional_codes(self) -> tuple[int, ...]:
        """The codes that may be missing without a declaration. `missing_values: []` disables them."""
        return () if self.missing_values == [] else CONVENTIONAL_CODES

    def to_numbers(self) -> Floats:
        return self._numbers.copy()

    @cached_property
    def _numbers(self) -> Floats:
        return parse_numbers(self.cells, self.location, self.decimal_mark)


def apply_missing_values(
    column: TextColumn, missing_values: list[str] | None, report: ValidationReport
) -> TextColumn:
    """Set the declared codes to null, comparing numbers by value, and reject spreadsheet error cells."""
    cells = column.cells
    for code in missing_values or ():
        code_mask = (
            pc.equal(pc.utf8_lower(cells), code.lower()).fill_null(False).to_numpy(zero_copy_only=False)
        )
        if is_number(code):
            numbers = pc.if_else(match_pattern(cells, r"^[+-]?\d+([.,]\d+)?$"), cells, None)
            code_mask |= parse_numbers(pc.replace_substring(numbers, ",", "."), "", ".") == parse_numbers(
                [code], "`missing_values`", "."
            )
        if code_mask.any():
            cells = pc.if_else(code_mask, None, cells)
            report.add_diagnostic(
                create_info(
                    "missing_code",
                    MISSING_CODE_TEMPLATE,
                    column=column.name,
                    value=code,
                    sample_count=SampleCount(code_mask.sum()),
                )
            )
    if error_cells := cells.filter(match_pattern(cells, SPREADSHEET_ERROR_PATTERN)):
        raise InputError(
            f"{column.location}: '{error_cells[0]}' is a spreadsheet error (n = {len(error_cells):,}). "
            "Correct the formula, or list the text under `missing_values`."
        )
    return replace(column, cells=cells, missing_values=missing_values)


@dataclass(frozen=True)
class Factor:
    """A categorical column. `codes` is each sample's index in the sorted `levels`, or -1 where missing."""

    levels: tuple[str, ...]
    codes: Integers

    @classmethod
    def from_cells(cls, cells: pa.Array) -> Factor:
        levels = pc.unique(cells.drop_null()).sort()
        return cls(tuple(levels.to_pylist()), pc.index_in(cells, levels).fill_null(-1).to_numpy())

    def to_labels(self) -> np.ndarray:
        """Return each sample's level, or '' where missing."""
        return np.array([*self.levels, ""], dtype=object)[self.codes]


def _create_empty_column_error(column: TextColumn) -> InputError:
    return InputError(f"{column.location} is missing for every sample in the study. Check the column.")


def parse_measurements(
    column: TextColumn, report: ValidationReport, *, allow_negative: bool = False
) -> Floats:
    """Return finite numbers, with NaN for missing cells and for missing-value codes such as -9.

    With `allow_negative`, the caller handles negative values, so none is reported as a suspect code.
    """
    values = column.to_numbers()
    if (overflow_mask := np.abs(values) > 1e100).any():
        raise InputError(
            f"{column.location}: '{column.cells[int(overflow_mask.argmax())]}' is infinite or exceeds 1e100. "
            "Correct it, or write NA if the value is missing."
        )
    for code in column.conventional_codes:
        if (values == code).any() and _is_missing_code(code, values, column, report):
            values[values == code] = np.nan
    if np.isnan(values).all():
        raise _create_empty_column_error(column)
    _validate_suspect_codes(values[values >= 0] if allow_negative else values, column, report)
    return values


def _is_missing_code(code: int, values: Floats, column: TextColumn, report: ValidationReport) -> bool:
    """Return True if `code` is isolated from the other values. If it is not, an excess of it is an error."""
    count = SampleCount((values == code).sum())
    fields: dict[str, Any] = {"column": column.name, "value": code, "sample_count": count}
    negatives = values[(values < 0) & ~np.isin(values, CONVENTIONAL_CODES)]
    if not (negatives <= code * 2 / 3).any() or np.isin(negatives, find_suspect_codes(values)).all():
        template = MISSING_CODE_TEMPLATE
        if len(negatives):
            template += " The column has other negative values: check that it is not a measurement."
            report.add_diagnostic(create_warning("missing_code_among_negatives", template, **fields))
        else:
            report.add_diagnostic(create_info("missing_code", template, **fields))
        return True
    max_tie_count = np.unique(negatives, return_counts=True)[1].max()
    if count > 5 + 3 * max_tie_count:
        raise InputError(
            f"{column.location}: {count:,} samples have {code}, which could mean missing but is within the "
            f"range of the other values. Set `missing_values: [{code}]`, or `[]` if it is data."
        )
    if code == -9 or count > 5:
        template = (
            "In '{column}', {value} is read as a measurement (n = {sample_count:,}), because it is within "
            "the range of the other values. If it means missing, list it under `missing_values`."
        )
        report.add_diagnostic(create_warning("missing_code_retained", template, **fields))
    return False


def _validate_suspect_codes(values: Floats, column: TextColumn, report: ValidationReport) -> None:
    if column.missing_values == [] or not len(codes := find_suspect_codes(values)):
        return
    code_list = ", ".join(f"{code:.10g}" for code in codes)
    if column.missing_values is None:
        raise InputError(
            f"{column.location} has {code_list} (n = {np.isin(values, codes).sum():,}), apart from its other "
            f"values, like missing-value codes. Set `missing_values: [{code_list}]`, or `missing_values: []` "
            "if they are data."
        )
    template = "In '{column}', {values} may be codes, but are read as data: `missing_values` omits them."
    report.add_diagnostic(
        create_warning("suspect_missing_code", template, column=column.name, values=code_list)
    )


def parse_sample_weights(column: TextColumn, report: ValidationReport) -> Floats:
    """Return positive weights. Surveys give 0 to samples outside a subsample, so 0 is missing."""
    values = parse_measurements(column, report, allow_negative=True)
    if (negative_mask := values < 0).any():
        raise InputError(
            f"{column.location} has {negative_mask.sum():,} negative `sample_weights`, such as "
            f"{values[negative_mask][0]:g}. Correct them, or list the value under `missing_values`."
        )
    return np.where(values > 0, values, np.nan)


def parse_baseline_risk(column: TextColumn, report: ValidationReport) -> Floats:
    hint = "`baseline_risk` must be a probability between 0 and 1. Divide percentages by 100."
    if percentages := column.cells.filter(match_pattern(column.cells, "%$")):
        raise InputError(f"{column.location} has '{percentages[0]}'. {hint}")
    values = parse_measurements(column, report)
    if np.nanmin(values) < 0 or np.nanmax(values) > 1:
        raise InputError(
            f"{column.location} ranges from {np.nanmin(values):g} to {np.nanmax(values):g}. {hint}"
        )
    return values


def parse_score(column: TextColumn, report: ValidationReport) -> Floats:
    """Parse a precomputed score. Outliers are reported, because one can dominate its metrics."""
    values = parse_measurements(column, report)
    observed_values = values[~np.isnan(values)]
    if observed_values.min() == observed_values.max():
        raise InputError(
            f"{column.location} is {observed_values.min():g} for every sample, and a constant score cannot "
            "be evaluated. Check how it was computed."
        )
    lower_decile, median, upper_decile = np.quantile(observed_values, [0.1, 0.5, 0.9])
    interdecile_range = upper_decile - lower_decile
    if 0 < OUTLIER_DISTANCE * interdecile_range < np.abs(observed_values - median).max():
        template = (
            "The score '{column}' has extreme outliers, which dominate its results. "
            "Check its minimum and maximum."
        )
        report.add_diagnostic(create_warning("score_outliers", template, column=column.name))
    return values


def parse_status(column: TextColumn, hint: str) -> tuple[Floats, str]:
    """Return 1 for a case and 0 for a control, and the label of cases. `hint` is appended to an error."""
    cells = pc.replace_substring_regex(pc.utf8_lower(column.cells), r"^(-?\d+)[.,]0*$", r"\1")
    factor = Factor.from_cells(
        mask_missing(cells, (*MISSING_NUMBER_TOKENS, *map(str, column.conventional_codes)))
    )
    if not factor.levels:
        raise _create_empty_column_error(column)
    for control_labels, case_labels in ((("0",), ("1",)), (("1",), ("2",)), (CONTROL_WORDS, CASE_WORDS)):
        if set(factor.levels) <= {*control_labels, *case_labels}:
            status = np.array([*(level in case_labels for level in factor.levels), np.nan])[factor.codes]
            return status, " or ".join(
                level for level in factor.levels if level in case_labels
            ) or case_labels[0]
    counts = np.bincount(factor.codes[factor.codes >= 0])
    levels_by_count = [factor.levels[code] for code in np.argsort(-counts, kind="stable")]
    raise InputError(
        f"{column.location} has the values {format_examples(levels_by_count, 6)}: case status is ambiguous. "
        f"Use one coding: 0/1, 1/2, true/false, yes/no or case/control, with NA for missing. "
        f"List any missing-value codes under `missing_values`. {hint}"
    )


def parse_factor(column: TextColumn, report: ValidationReport, *, merge_equivalent: bool) -> Factor:
    """Parse levels verbatim, but 1.0 as 1 and -9 as missing. `merge_equivalent` equates York and YORK."""
    cells = pc.replace_substring_regex(column.cells, r"^(-?\d+)[.,]0+$", r"\1")
    if column.conventional_codes and (count := SampleCount(pc.equal(cells, "-9").true_count)):
        cells = mask_missing(cells, ("-9",))
        report.add_diagnostic(
            create_info(
                "missing_code", MISSING_CODE_TEMPLATE, column=column.name, value=-9, sample_count=count
            )
        )
    factor = Factor.from_cells(mask_missing(cells))
    if not factor.levels:
        raise _create_empty_column_error(column)
    # The most frequent spelling is last, so it names the merged level.
    order = np.argsort(np.bincount(factor.codes[factor.codes >= 0]), kind="stable")
    levels_by_key = {_normalize_level(factor.levels[code]): factor.levels[code] for code in order}
    if not merge_equivalent or len(levels_by_key) == len(factor.levels):
        return factor
    template = (
        "In '{column}', levels that differ only in letter case, whitespace or a trailing period are merged. "
        "To keep them distinct, list the column under `categorical`."
    )
    report.add_diagnostic(create_warning("levels_merged", template, column=column.name))
    merged_levels = pa.array([levels_by_key[_normalize_level(level)] for level in factor.levels])
    return Factor.from_cells(merged_levels.take(pa.array(factor.codes, mask=factor.codes < 0)))


def _normalize_level(level: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", level).casefold().split()).rstrip(".")


def parse_sets(column: TextColumn, report: ValidationReport) -> np.ndarray:
    """Return each sample's set in a predefined split, or '' if it is excluded."""
    factor = parse_factor(column, report, merge_equivalent=False)
    sets = {level: SET_ALIASES.get(normalize_column_name(level).replace("_", "")) for level in factor.levels}
    # "Validation" means tuning in some fields and testing in others: only a named target disambiguates it.
    if TARGET in sets.values() and TUNING not in sets.values():
        sets |= {
            level: TUNING for level in factor.levels if normalize_column_name(level) in VALIDATION_ALIASES
        }
    if invalid_levels := [level for level, set_name in sets.items() if set_name is None]:
        raise InputError(
            f"{column.location} has {format_examples(invalid_levels)}, which `split.column` does not accept. "
            "Write discovery, tuning or target for each sample, or leave the cell empty to exclude it."
        )
    if TARGET not in sets.values():
        raise InputError(f"{column.location} has no target samples. Write target for those to evaluate.")
    if aliases := [
        Message("'{level}' as {set_name}", level=level, set_name=set_name)
        for level, set_name in sets.items()
        if set_name not in (level, "")
    ]:
        report.add_diagnostic(
            create_info(
                "set_aliases", "In '{column}', prsflow reads {aliases}.", column=column.name, aliases=aliases
            )
        )
    return np.array([*sets.values(), ""], dtype=object)[factor.codes]


def find_suspect_codes(values: Floats) -> Floats:
    """Return the values of a numeric column that are more plausible as missing-value codes than as data."""
    levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    codes = np.union1d(_find_negative_codes(levels, counts), _find_distant_codes(levels, counts))
    data_values = values[~np.isnan(values) & ~np.isin(values, codes)]
    return np.union1d(codes, [0]) if _is_zero_code(data_values) else codes


def _is_zero_code(values: Floats) -> bool:
    """Return True if 0 is repeated, and more than an interquartile range below a continuous distribution."""
    other_values = values[values != 0]
    if len(values) - len(other_values) < MIN_TIE_COUNT or len(np.unique(other_values)) < 10:
        return False
    lower_quartile, upper_quartile = np.quantile(other_values, [0.25, 0.75])
    return bool(other_values.min() > max(upper_quartile - lower_quartile, np.median(other_values) / 5))


def _find_negative_codes(levels: Floats, counts: Integers) -> Floats:
    """Return the negative values if all are usual codes, unless they continue an integer scale."""
    negatives = levels[levels < 0]
    if not 0 < len(negatives) < len(levels) - 1 or not np.isin(negatives, NEGATIVE_CODES).all():
        return levels[:0]
    negative_fraction = counts[: len(negatives)].sum() / counts.sum()
    is_balanced = negative_fraction >= 0.15 and -2 * levels[0] >= levels[-1] >= -levels[0] / 2
    # Codes leave gaps, as -1 and -3 do. A tail runs -1, -2, ... from 0, and has gaps only at its end.
    is_tail = np.isin([-2, -1, 0], levels).all() and not (levels % 1).any()
    if is_tail:
        tail_counts = counts[: len(negatives) + 1]
        is_tail = tail_counts[:-1].max() <= 2 * tail_counts[-1] + 5 and levels[0] >= -2 * len(negatives)
    return levels[:0] if is_tail or (is_balanced and len(negatives) >= (levels > 0).sum() / 2) else negatives


def _find_distant_codes(levels: Floats, counts: Integers) -> Floats:
    """Return the values outside the range of the others, by a margin that is smaller for a usual code."""
    usual_mask = np.isin(levels, (*NEGATIVE_CODES, *POSITIVE_CODES))
    tied_mask = counts >= MIN_TIE_COUNT
    candidate_mask = usual_mask & ((np.abs(levels) > 3) | (levels % 1).any())
    if len(levels) > 6:
        candidate_mask[[0, -1]] |= (tied_mask & (levels % 1 == 0))[[0, -1]]
    other_levels = levels[~candidate_mask]
    if len(other_levels) < 2:
        return levels[:0]
    minimum, maximum = other_levels[[0, -1]]
    distances = np.maximum(minimum - levels, levels - maximum) / (maximum - minimum)
    gaps = np.diff(levels, prepend=-np.inf, append=np.inf)
    inner_gaps = np.where(levels > maximum, gaps[:-1], gaps[1:])
    margins = np.where(usual_mask, np.where(tied_mask, 0.75, 2), 3)
    distant_mask = candidate_mask & (distances > margins)
    # Consecutive integers, as in a scale from -10 to 3, continue the distribution.
    return levels[distant_mask] if (inner_gaps[distant_mask] > 1).any() else levels[:0]
