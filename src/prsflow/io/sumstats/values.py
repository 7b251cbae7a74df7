"""Convert the numbers that a GWAS reports to beta, standard error, z, -log10 p and sample sizes."""

from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import log_ndtr, ndtri_exp

from prsflow.core.arrays import Floats, Mask
from prsflow.core.errors import InputError
from prsflow.io.external import Batch, ExternalFile, count_rows

RATIO_ROLES = {"odds_ratio", "hazard_ratio"}
SAMPLE_SIZE_ROLES = ("n", "n_effective", "half_n_effective", "n_cases", "n_controls")
ADDITIVE_TESTS = ("ADD", "ADD-WGR-LR", "ADD-WGR-FIRTH", "ADD-WGR-SPA", "ADD-CONDTL")
_LN_10 = np.log(10)
_NEGATIVE_EXPONENT_PATTERN = r"^\+?(?P<mantissa>\d*[.,]?\d*)[eE](?P<exponent>[-−]\d+)$"


class StatisticsBatch(NamedTuple):
    """The numbers of one batch, with respect to the file's effect allele.

    `values` has beta, standard_error, z, neg_log10_p, is_ratio, n, n_effective and frequency. A value that
    the file does not determine is NaN. A p-value of 0 gives an infinite neg_log10_p.
    """

    values: dict[str, np.ndarray]
    has_effect: Mask
    is_additive: Mask


def parse_statistics(file: ExternalFile, batch: Batch) -> StatisticsBatch:
    values = _parse_effects(file, batch) | _parse_sample_sizes(file, batch)
    values["frequency"] = file.parse_frequencies(batch)
    if {"minor_allele", "minor_frequency"} <= batch.keys():
        is_minor = np.asarray(
            pc.equal(pc.ascii_upper(batch["minor_allele"]), pc.ascii_upper(batch["effect_allele"]))
        )
        minor_frequency = file.parse_numbers(batch, "minor_frequency")
        values["frequency"] = np.where(is_minor, minor_frequency, 1 - minor_frequency)
    has_sign = np.isfinite(values["beta"]) | np.isfinite(values["z"])
    has_effect = has_sign & ~np.isinf(values["beta"]) & ~np.isnan(values["neg_log10_p"])
    is_additive = np.ones(len(has_effect), bool)
    if "test" in batch:
        is_additive = np.asarray(pc.is_in(pc.ascii_upper(batch["test"]), pa.array(ADDITIVE_TESTS)))
    return StatisticsBatch(values, has_effect, is_additive)


def convert_z_to_neg_log10_p(z: Floats) -> Floats:
    """Return -log10 of the two-sided p-value, without underflow."""
    return np.maximum(-(log_ndtr(-np.abs(z)) + np.log(2)) / _LN_10, 0)


def convert_neg_log10_p_to_z(neg_log10_p: Floats) -> Floats:
    """Return |z| for a two-sided p-value."""
    return np.abs(ndtri_exp(-neg_log10_p * _LN_10 - np.log(2)))


def fill_nan(values: Floats | float, *fallbacks: Floats | float) -> Floats:
    """Return, elementwise, the first argument that is not NaN."""
    result = np.asarray(values)
    for fallback in fallbacks:
        result = np.where(np.isnan(result), fallback, result)
    return result


def can_determine_sample_size(file: ExternalFile, batch: Batch) -> bool:
    """Return whether the file has sample sizes, or a scale on which standard errors imply them."""
    return bool({*batch, *file.metadata} & {*SAMPLE_SIZE_ROLES, *RATIO_ROLES, "scale"})


def raise_missing_sample_size(file: ExternalFile) -> NoReturn:
    raise InputError(
        f"{file.path} has no sample size, which the score's `method` requires. Add `n` to the score: "
        "the sample count, or 4 / (1/cases + 1/controls) for a case-control study."
    )


def _parse_effects(file: ExternalFile, batch: Batch) -> dict[str, np.ndarray]:
    beta = file.parse_numbers(batch, "beta")
    is_ratio = np.full(len(beta), file.metadata.get("scale") == "log_ratio")
    for role in sorted(batch.keys() & RATIO_ROLES):
        log_ratios = file.parse_log_ratios(batch, role)
        beta, is_ratio = fill_nan(beta, log_ratios), is_ratio | np.isfinite(log_ratios)
    standard_error = file.parse_numbers(batch, "standard_error")
    standard_error[~((standard_error > 0) & np.isfinite(standard_error))] = np.nan
    z = fill_nan(beta / standard_error, file.parse_numbers(batch, "z"))
    neg_log10_p = _parse_neg_log10_p(file, batch)
    missing_indices = np.flatnonzero(np.isnan(neg_log10_p))
    neg_log10_p[missing_indices] = convert_z_to_neg_log10_p(z[missing_indices])
    return {
        "beta": beta,
        "standard_error": standard_error,
        "z": z,
        "neg_log10_p": neg_log10_p,
        "is_ratio": is_ratio,
    }


def _parse_neg_log10_p(file: ExternalFile, batch: Batch) -> Floats:
    """Return -log10 p from the first of the roles neg_log10_p, log10_p and p that has a value."""
    neg_log10_p = np.full(count_rows(batch), np.nan)
    if "neg_log10_p" in batch:
        neg_log10_p = file.parse_numbers(batch, "neg_log10_p")
        _reject_values(file, "neg_log10_p", neg_log10_p[neg_log10_p < -1e-6], "-log10 p", "log10_p")
    if "log10_p" in batch:
        log10_p = file.parse_numbers(batch, "log10_p")
        _reject_values(file, "log10_p", log10_p[log10_p > 1e-6], "log10 p", "neg_log10_p")
        neg_log10_p = fill_nan(neg_log10_p, -log10_p)
    if "p" in batch and np.isnan(neg_log10_p).any():
        neg_log10_p = fill_nan(neg_log10_p, _convert_p_column(file, batch))
    return np.abs(neg_log10_p)


def _convert_p_column(file: ExternalFile, batch: Batch) -> Floats:
    p = file.parse_numbers(batch, "p")
    _reject_values(file, "p", p[(p < 0) | (p > 1 + 1e-6)], "a p-value", "neg_log10_p")
    with np.errstate(divide="ignore"):
        neg_log10_p = -np.log10(p)
        # A value such as 6.7e-536 underflows float64, so its mantissa and exponent are parsed separately.
        underflow_indices = np.flatnonzero(p < 1e-300)
        groups = pc.extract_regex(batch["p"].take(underflow_indices), _NEGATIVE_EXPONENT_PATTERN)
        mantissa, exponent = (
            file.parse_numbers({"p": pc.struct_field(groups, name).fill_null("")}, "p")
            for name in ("mantissa", "exponent")
        )
        neg_log10_p[underflow_indices] = fill_nan(
            -np.log10(mantissa) - exponent, neg_log10_p[underflow_indices]
        )
    return neg_log10_p


def _reject_values(
    file: ExternalFile, role: str, invalid_values: Floats, quantity: str, suggested_role: str
) -> None:
    if len(invalid_values):
        raise InputError(
            f"{file.describe_column(role)}: {invalid_values[0]:g} cannot be {quantity}. "
            "Correct the value, or declare the column's role, as in "
            f"`columns: {{{suggested_role}: {file.columns.get(role, 'NAME')}}}`."
        )


def _parse_size_column(file: ExternalFile, batch: Batch, role: str) -> Floats:
    sizes = file.parse_numbers(batch, role)
    cells = batch[role].filter(sizes > 0)
    if (
        len(cells)
        and np.nanmax(sizes) < 1000
        and pc.all(pc.match_substring_regex(cells, r"\.\d{3}$")).as_py()
    ):
        raise InputError(
            f"{file.describe_column(role)}: the point in '{cells[0]}' could mark decimals or thousands. "
            f"Write the column without it, or add `columns: {{{role}: none}}` and `n` to the score."
        )
    return sizes


def _parse_sample_sizes(file: ExternalFile, batch: Batch) -> dict[str, np.ndarray]:
    """Return n and n_effective = 4 / (1/cases + 1/controls). Columns take priority over the metadata."""
    columns = {role: _parse_size_column(file, batch, role) for role in SAMPLE_SIZE_ROLES if role in batch}
    columns = {role: np.where((size > 0) & np.isfinite(size), size, np.nan) for role, size in columns.items()}
    study = {role: float(file.metadata.get(role, "nan")) for role in ("n", "n_cases", "n_controls")}
    total, cases, controls = (columns.get(role, size) for role, size in study.items())
    if "n" in columns and "n_cases" not in columns:
        # Apply the study's case fraction to each variant's sample size.
        study_total = fill_nan(study["n_cases"] + study["n_controls"], study["n"])
        cases, controls = total * cases / study_total, np.nan
    total = fill_nan(columns.get("n", np.nan), cases + controls, total)
    with np.errstate(invalid="ignore"):
        balanced_size = 4 * cases * (1 - cases / total)
    effective_size = fill_nan(
        columns.get("n_effective", np.nan),
        2 * columns.get("half_n_effective", np.nan),
        np.where(balanced_size > 0, balanced_size, np.nan),
    )
    zeros = np.zeros(count_rows(batch), np.float32)
    return {
        "n": (zeros + total).astype(np.float32),
        "n_effective": (zeros + effective_size).astype(np.float32),
    }
