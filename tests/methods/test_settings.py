import subprocess
import sys

import pytest
from pydantic import ValidationError

from prsflow.methods.base import MethodRequirements
from prsflow.methods.settings import (
    ScoreSettings,
    create_default_scores,
    get_requirements,
    order_scores,
    select_fit_inputs,
)

STORED_KEYS = "method weights column traits sumstats columns n overlap min_coverage p r2 window_kb"


def create_scores(**scores):
    return {name: ScoreSettings.model_validate(settings) for name, settings in scores.items()}


def test_a_dump_has_the_keys_of_stored_provenance_and_validates():
    for score in create_default_scores().values():
        assert score.model_dump().keys() >= set(STORED_KEYS.split())
        assert ScoreSettings.model_validate(score.model_dump()) == score


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "exactly one of"),
        ({"method": "bayes", "weights": "a.txt"}, "exactly one of"),
        ({"method": "lasso"}, "'clump_threshold', 'bayes'"),
        ({"method": "ensemble", "sumstats": "a.txt"}, "`sumstats` requires `method: bayes` or"),
        ({"weights": "a.txt", "sumstats": "a.txt"}, "`sumstats` requires"),
        ({"method": "bayes", "p": 0.1}, "`p` is for `method: clump_threshold` only"),
        ({"weights": "a.txt", "window_kb": 5}, "`window_kb` is for"),
        ({"method": "bayes", "n": 100}, "describes a `sumstats` file"),
        ({"method": "bayes", "overlap": "none"}, "`overlap` is for"),
    ],
)
def test_inconsistent_settings_are_rejected(settings, message):
    with pytest.raises(ValidationError, match=message):
        ScoreSettings.model_validate(settings)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"weights": "a.txt"}, MethodRequirements()),
        ({"method": "Bayes"}, MethodRequirements(gwas=True, correlations=True)),
        ({"method": "bayes", "sumstats": "a.txt"}, MethodRequirements(correlations=True)),
        ({"method": "clump_threshold", "p": 0.1}, MethodRequirements(gwas=True, tuning=True)),
        ({"method": "clump_threshold", "p": 0.1, "r2": 0.1}, MethodRequirements(gwas=True)),
        ({"method": "ensemble"}, MethodRequirements(gwas=True, tuning=True, correlations=True)),
    ],
)
def test_requirements_depend_on_the_method_and_its_options(settings, expected):
    assert get_requirements(create_scores(score=settings)) == expected


def test_an_ensemble_is_the_headline_and_reads_only_scoring_files_without_overlap():
    scores = create_scores(
        unknown={"weights": "a.txt"},
        disjoint={"weights": "b.txt", "overlap": "none"},
        precomputed={"column": "prs", "overlap": "none"},
        combined={"method": "ensemble"},
    )
    assert order_scores(scores) == ["combined", "unknown", "disjoint", "precomputed"]
    assert list(select_fit_inputs(scores)) == ["disjoint", "combined"]
    assert get_requirements(scores) == MethodRequirements(tuning=True)
    del scores["combined"]
    assert not select_fit_inputs(scores)


def test_importing_the_methods_does_not_import_numpy():
    script = "import sys, prsflow.methods.settings; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
