"""A step receives the settings that it declares, and no others."""

import pkgutil
import re

import pytest
from pydantic import ValidationError

from prsflow import steps
from prsflow.steps import describe_risk
from prsflow.steps.base import StepParameters
from tests.studies import ROOT


def test_an_undeclared_setting_cannot_be_read():
    with pytest.raises(AttributeError, match="quantiles"):
        _ = describe_risk.Parameters(seed=7, replicate_count=20, traits=["y"]).quantiles


def test_a_declared_setting_has_no_default():
    with pytest.raises(ValidationError, match="seed"):
        describe_risk.Parameters(replicate_count=20, traits=["y"])
    with pytest.raises(TypeError, match="seed"):

        class Parameters(StepParameters):
            seed: int = 1


def test_each_rule_shares_its_name_with_its_script_and_its_step():
    rules = "".join(path.read_text() for path in ROOT.glob("workflow/rules/*.smk"))
    scripts = dict(re.findall(r'rule (\w+):.*?scripts/(\w+)\.py"', rules, re.DOTALL))
    assert set(scripts) == {module.name for module in pkgutil.iter_modules(steps.__path__)} - {"base"}
    for rule, script in scripts.items():
        assert script == rule
        assert f'run_job(snakemake, "{rule}")' in (ROOT / f"scripts/{script}.py").read_text()
