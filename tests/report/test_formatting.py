import math

import numpy as np
import pytest

from prsflow.report.formatting import (
    Estimate,
    format_list,
    format_log_p_value,
    format_p_value,
    truncate_text,
)


@pytest.mark.parametrize(
    ("estimate", "expected"),
    [
        (Estimate(0.09699, 0.0861, 0.1079), "0.097 (0.086 to 0.108)"),
        (Estimate(0.00031, 0.0, 0.0012), "0.0003 (0.0000 to 0.0012)"),
        (Estimate(0.951, 0.88, 0.994, "odds_ratio_per_sd"), "0.95 (0.88 to 0.99)"),
        (Estimate(1.004, 1.001, 1.007), "1.004 (1.001 to 1.007)"),
        (Estimate(-0.0001, -0.2, 0.2), "0.000 (-0.200 to 0.200)"),
        (Estimate(2.5, 0.1, math.inf), "2.50"),
        (Estimate(), "not estimated"),
    ],
)
def test_estimate_decimals_resolve_the_interval(estimate, expected):
    assert str(estimate) == expected


def test_rounding_error_is_within_half_the_interval():
    random = np.random.default_rng(1)
    for value, relative_margin in zip(
        10 ** random.uniform(-6, 4, 500), 10 ** random.uniform(-3, 0, 500), strict=True
    ):
        estimate = Estimate(value, value * (1 - relative_margin), value * (1 + relative_margin))
        assert abs(float(estimate.value_text) - value) <= relative_margin * value


def test_p_values_do_not_underflow():
    assert format_log_p_value(536 - math.log10(6.7)) == "6.7e-536"
    assert [format_p_value(p) for p in (9.99e-5, 0.05, 1, 0)] == ["1.0e-4", "0.050", "1.0", "<1e-300"]


def test_long_lists_and_names_are_truncated():
    assert format_list(list("abcde"), max_items=3) == "a, b and 3 more"
    assert truncate_text("a_very_long_score_name_v2", 11) == "a_ver…me_v2"
