"""Covariates, strata and groups: numeric or categorical parsing, terms, and the design matrix."""

import itertools
import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np
import pyarrow.compute as pc

from prsflow.core import limits
from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.diagnostics import create_info
from prsflow.core.errors import InputError
from prsflow.domain.results import ValidationReport
from prsflow.io.phenotypes.columns import Factor, TextColumn, parse_factor, parse_measurements
from prsflow.io.phenotypes.ids import format_examples
from prsflow.io.phenotypes.outcomes import DATE_PATTERN
from prsflow.io.tables.cells import FLOAT_PATTERN, MISSING_NUMBER_TOKENS, mask_missing, match_pattern
from prsflow.io.tables.text import normalize_column_name

Covariate = Floats | Factor
QUANTITY_PATTERN = r"^[<>$€£]? ?[+-]?\d[\d.,' \x{a0}\x{202f}]*[%a-zA-Z]{0,6}$"
# Both are searched in a column's name, in lower case and with spaces between its words.
CODE_NAME_PATTERN = (
    r"cent(re|er)|batch|ethnic|cohort\b|\b(site|array|chip|plate|region|race|code|id|pair|set|strat(a|um)"
    r"|match(ed)?|family|clinic|hospital|country|county|study|cage|herd|block)(id)?\b"
)
QUANTITY_NAME_PATTERN = (
    r"\b(age|year|yob\b|count\b|num|n\b|month|day|hour|score|size\b|dos(e|age)\b|bmi\b|pc\b)"
)
# Bounds on a column's residual norm, given the preceding columns, relative to its centred norm.
COLLINEAR_RESIDUAL, ILL_CONDITIONED_RESIDUAL = 1e-10, 1e-3

Term = tuple[tuple[str, int | None], ...]
"""Each operand's column, and its exponent if one is written."""


def parse_covariate(column: TextColumn, is_categorical: bool | None, report: ValidationReport) -> Covariate:
    """Return numbers or a factor. If `is_categorical` is None, integers that look like codes are a factor."""
    if not is_categorical:
        _reject_dates(column)
    if not is_categorical and is_numeric_column(column):
        try:
            values = column.to_numbers()
        except InputError as error:
            if not 0 < pc.count_distinct(column.cells).as_py() <= 30:
                raise
            raise InputError(f"{error} If the values are levels, list it under `categorical`.") from error
        if is_categorical is False or not is_category_code(column.name, values):
            return parse_measurements(column, report)
        template = (
            "The covariate '{column}' has few distinct integers, and is fitted as categorical. "
            "To fit one slope instead, write it as `{column}^1`."
        )
        report.add_diagnostic(create_info("category_code", template, column=column.name))
    factor = parse_factor(column, report, merge_equivalent=not is_categorical)
    _reject_identifiers(column, factor, "a covariate")
    return factor


def parse_strata(column: TextColumn, report: ValidationReport) -> Integers:
    factor = parse_factor(column, report, merge_equivalent=False)
    _reject_identifiers(column, factor, "`strata`")
    return factor.codes.astype(np.int64)


def parse_group(column: TextColumn, is_categorical: bool, report: ValidationReport) -> np.ndarray:
    factor = parse_factor(column, report, merge_equivalent=not is_categorical)
    _reject_identifiers(column, factor, "`groups`")
    validate_level_count(column.location, factor, limits.MAX_GROUP_LEVELS, "`groups`")
    return factor.to_labels()


def is_numeric_column(column: TextColumn) -> bool:
    """Return True if the column is mostly numeric, so that a word in it is an error and not a level."""
    with suppress(InputError):
        column.to_numbers()
        return True
    value_counts = pc.value_counts(mask_missing(column.cells, (*MISSING_NUMBER_TOKENS, "-9")).drop_null())
    distinct_values, counts = value_counts.field("values"), value_counts.field("counts").to_numpy()
    number_mask = match_pattern(distinct_values, FLOAT_PATTERN)
    quantity_mask = match_pattern(distinct_values, QUANTITY_PATTERN)
    is_mostly_numeric = (
        counts[number_mask].sum() > counts.sum() / 2 or number_mask.sum() > (~number_mask).sum()
    )
    return bool(is_mostly_numeric or quantity_mask.sum() > max(12, len(distinct_values) / 2))


def is_category_code(name: str, values: Floats) -> bool:
    """Return True for 3 or more distinct integers that, by their name or their counts, label categories."""
    levels, counts = np.unique(values[np.isfinite(values) & (values != -9)], return_counts=True)
    if len(levels) < 3 or (levels % 1).any() or len(levels) > 0.6 * counts.sum():
        return False
    words = " ".join(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold()))
    if re.search(QUANTITY_NAME_PATTERN, words):
        return bool(re.search(rf"({CODE_NAME_PATTERN}) num(ber)?$", words))
    if re.search(CODE_NAME_PATTERN, words):
        return True
    is_matched_set = len(levels) >= 30 and (counts >= 2).mean() > 0.95 and counts.max() <= 6
    max_level_count = 25 if np.median(levels) < 10_000 else limits.MAX_COVARIATE_LEVELS
    return bool(is_matched_set or len(levels) <= min(max_level_count, counts.sum() / 10))


def _reject_dates(column: TextColumn) -> None:
    """A date of birth would otherwise become one indicator per day, which biases the score's effect."""
    cells = mask_missing(pc.unique(column.cells)[:1000]).drop_null()
    if len(cells) > 2 and match_pattern(cells, rf"{DATE_PATTERN}|^-?\d+ days\b").mean() > 0.5:
        raise InputError(
            f"{column.location} holds dates or durations ({format_examples(cells.to_pylist())}). "
            "Convert them to numbers, such as years. If they are batches, list it under `categorical`."
        )


def _reject_identifiers(column: TextColumn, factor: Factor, role: str) -> None:
    level_count, sample_count = len(factor.levels), int((factor.codes >= 0).sum())
    if level_count > max(20, 0.9 * sample_count):
        raise InputError(
            f"{column.location} has {level_count:,} levels among {sample_count:,} samples "
            f"({format_examples(factor.levels)}), like a column of IDs. It cannot be used for {role}."
        )


def validate_level_count(location: str, factor: Factor, limit: int, role: str) -> None:
    if len(factor.levels) > limit:
        raise InputError(
            f"{location} has {len(factor.levels):,} levels ({format_examples(factor.levels)}), "
            f"and the limit for {role} is {limit:,}. Merge levels, or remove it there."
        )


def expand_term(term: Term, operands: Mapping[str, Covariate]) -> dict[str, Covariate]:
    """Return the covariates of `term` by name. As in an R formula, a product includes its main effects."""
    main_effects: dict[str, Covariate] = {}
    powers: list[Covariate] = []
    for column, exponent in term:
        operand = operands[column]
        if exponent and isinstance(operand, Factor):
            raise InputError(
                f"The covariate '{format_term(term)}' has a power of '{column}', which is categorical."
            )
        name = column if exponent == 1 else format_term(((column, exponent),))
        with np.errstate(over="ignore"):
            powers.append(operand**exponent if exponent and not isinstance(operand, Factor) else operand)
        main_effects[name] = powers[-1]
    products = _multiply_operands(term, powers) if len(term) > 1 else {}
    covariates = main_effects | products
    if any(
        not isinstance(values, Factor) and (np.abs(values) > 1e100).any() for values in covariates.values()
    ):
        raise InputError(f"The covariate '{format_term(term)}' exceeds 1e100. Rescale its columns.")
    return covariates


def _multiply_operands(term: Term, operands: list[Covariate]) -> dict[str, Covariate]:
    column_count = math.prod(len(operand.levels) - 1 for operand in operands if isinstance(operand, Factor))
    if column_count > limits.MAX_COVARIATE_LEVELS:
        raise InputError(
            f"The covariate '{format_term(term)}' has {column_count:,} columns, and the limit is "
            f"{limits.MAX_COVARIATE_LEVELS:,}. Merge levels, or remove it."
        )
    columns_by_operand = []
    for power, operand in zip(term, operands, strict=True):
        name = format_term((power,))
        if isinstance(operand, Factor):
            codes = np.where(operand.codes < 0, np.nan, operand.codes)
            columns = {
                f"{name}={level}": 0 * codes + (codes == code)
                for code, level in enumerate(operand.levels)
                if code
            }
        else:
            columns = {name: operand}
        columns_by_operand.append(columns.items())
    with np.errstate(over="ignore", invalid="ignore"):
        return {
            "*".join(name for name, _ in combination): np.prod([values for _, values in combination], axis=0)
            for combination in itertools.product(*columns_by_operand)
        }


def get_observed_mask(covariate: Covariate) -> Mask:
    return covariate.codes >= 0 if isinstance(covariate, Factor) else ~np.isnan(covariate)


def build_design_matrix(
    covariates: dict[str, Covariate], sample_indices: Integers
) -> tuple[Floats, tuple[str, ...]]:
    """Return the matrix and its column names. A factor is dummy-coded against its most frequent level."""
    columns: list[tuple[str, np.ndarray]] = []
    for name, covariate in covariates.items():
        if not isinstance(covariate, Factor):
            columns.append((name, covariate[sample_indices]))
            continue
        codes = covariate.codes[sample_indices]
        counts = np.bincount(codes, minlength=1)
        indicator_codes = [code for code in np.flatnonzero(counts) if code != counts.argmax()]
        # A single level yields a constant column, which is later dropped and reported.
        columns += [(f"{name}={covariate.levels[code]}", codes == code) for code in indicator_codes] or [
            (name, codes)
        ]
    matrix = np.empty((len(sample_indices), len(columns)), order="F")
    for index, (_, values) in enumerate(columns):
        matrix[:, index] = values
    _residualize_ill_conditioned(
        matrix, [index for index, (_, values) in enumerate(columns) if values.dtype.kind == "f"]
    )
    return matrix, tuple(name for name, _ in columns)


def _residualize_ill_conditioned(matrix: Floats, column_indices: list[int]) -> None:
    """Replace each nearly collinear column, such as a year cubed, by its residual on the preceding columns.

    The span is unchanged, but the normal equations of later fits can then resolve that column.
    """
    if len(matrix) <= len(column_indices):
        return
    basis = np.empty((len(column_indices), len(matrix)))
    rank = 0
    for index in column_indices:
        residual = matrix[:, index] - matrix[0, index]
        residual -= residual.mean()
        centered_norm = np.linalg.norm(residual)
        for _ in range(2):  # The second pass removes the rounding error of the first.
            residual -= (basis[:rank] @ residual) @ basis[:rank]
        norm = np.linalg.norm(residual)
        if norm > COLLINEAR_RESIDUAL * centered_norm:
            basis[rank] = residual / norm
            rank += 1
            if norm < ILL_CONDITIONED_RESIDUAL * centered_norm:
                matrix[:, index] = residual


def parse_term(covariate: str, available_names: Collection[str]) -> Term:
    """Parse `covariate`. It is a single column if it is one of `available_names`, or is not a valid term."""
    plain_term = ((covariate, None),)
    if not re.search(r"[*^]", covariate):
        return plain_term
    if normalize_column_name(covariate) in map(normalize_column_name, available_names):
        return plain_term
    operands = []
    for text in covariate.replace("**", "^").split("*"):
        column, caret, exponent = map(str.strip, text.partition("^"))
        if not column or (caret and not re.fullmatch("[1-9]", exponent)):
            return plain_term
        operands.append((column, int(exponent) if caret else None))
    return tuple(operands)


def get_term_columns(covariate: str, available_names: Collection[str]) -> list[str]:
    return [column for column, _ in parse_term(covariate, available_names)]


def format_term(term: Term) -> str:
    return "*".join(f"{column}^{exponent}" if exponent else column for column, exponent in term)
