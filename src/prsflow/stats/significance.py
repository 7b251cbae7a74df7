"""Two-sided p-values on the -log10 scale, which does not underflow, and multiple-testing adjustment."""

import numpy as np
from scipy import special

from prsflow.core.arrays import Floats

LOG_2, LOG_10 = np.log(2), np.log(10)


def compute_normal_neg_log10_p(z: Floats) -> Floats:
    return np.abs(special.log_ndtr(-np.abs(z)) + LOG_2) / LOG_10


def compute_absolute_z(neg_log10_p: Floats) -> Floats:
    """Return the |z| whose two-sided normal p-value is 10 ** -`neg_log10_p`."""
    return np.abs(special.ndtri_exp(-neg_log10_p * LOG_10 - LOG_2))


def compute_student_neg_log10_p(t: Floats, degrees_of_freedom: int) -> Floats:
    """Return -log10 of p = I_x(a, 1/2), with a = df / 2 and x = df / (df + t²).

    Where p underflows, it is x^a / (a B(a, 1/2) sqrt(1 - x)) times the hypergeometric series
    2F1(1/2, 1; a + 1; -df / t²), whose terms decrease by a factor of about t².
    """
    with np.errstate(divide="ignore"):
        neg_log10_p = np.abs(np.log10(2 * special.stdtr(degrees_of_freedom, -np.abs(t))))
    underflow_mask = neg_log10_p > 290
    if underflow_mask.any():
        a, odds = degrees_of_freedom / 2, degrees_of_freedom / t[underflow_mask] ** 2
        series = 1.0 + 0 * odds
        for term in (2, 1, 0):
            series = 1 - (term + 0.5) / (a + 1 + term) * odds * series
        factor = np.sqrt(1 + odds) * series / a
        neg_log_p = a * np.log1p(1 / odds) + special.betaln(a, 0.5) - np.log(factor)
        neg_log10_p[underflow_mask] = neg_log_p / LOG_10
    return neg_log10_p


def compute_saddlepoint_neg_log10_p(
    log_likelihood_ratio: Floats, wald_z: Floats, skew_ratio: float
) -> Floats:
    """Return -log10 of twice the score statistic's tail. `wald_z` is absolute, and NaN under separation.

    With L = `log_likelihood_ratio` and r = sqrt(2 L), the saddlepoint tail is the normal tail at
    r* = r + log(`wald_z` / r) / r (Barndorff-Nielsen 1986); `skew_ratio` scales the second term. A separated
    outcome is the most extreme, so its probability exp(-L) is twice its mid-p. That is also Chernoff's bound
    on any tail, and is used wherever r* gives a larger p-value.
    """
    log_likelihood_ratio = np.maximum(log_likelihood_ratio, 0)
    root = np.sqrt(2 * log_likelihood_ratio)
    with np.errstate(divide="ignore", invalid="ignore"):
        correction = np.where(root > 0.1, np.log(wald_z / root) / root, 0 * wald_z)  # 0 / 0 at r = 0.
    adjusted_root = np.maximum(root + skew_ratio * correction, 0)
    return np.fmax(compute_normal_neg_log10_p(adjusted_root), log_likelihood_ratio / LOG_10)


def adjust_for_empty_tail(neg_log10_p: Floats, skewness: Floats) -> Floats:
    """Undo the doubling of a tail where no outcome in the opposite tail is as unlikely, as in Blaker's test.

    A count with expectation 1 can be 5, but not -3. A count of skewness s, signed towards the observed tail,
    is zero with probability exp(-1 / s²). A tail probability below half of that is not doubled.
    """
    log_tail = -neg_log10_p * LOG_10 - LOG_2
    log_zero_probability = -1 / np.maximum(skewness, 1e-6) ** 2
    opposite_tail_weight = np.clip(2 - np.exp(np.minimum(log_zero_probability - log_tail, 1)), 0, 1)
    return neg_log10_p + np.log10(2 / (1 + opposite_tail_weight))


def adjust_holm(p_values: Floats) -> Floats:
    """Apply Holm's (1979) step-down adjustment, which is valid under any dependence. NaN is not counted."""
    order = np.argsort(p_values)[: np.count_nonzero(~np.isnan(p_values))]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.minimum(np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)), 1)
    return adjusted
