"""Files that must stay consistent with one another, and the Snakemake catalog's rules."""

import re
import tomllib

import yaml
from packaging.requirements import Requirement

from prsflow.config.reference import render_reference_files
from tests.studies import BIN, ROOT, run_command

FOR_THE_LAUNCHER = {"snakemake", "snakemake-executor-plugin-slurm", "statsmodels", "typer"}
PYPI_NAMES = {"matplotlib-base": "matplotlib", "python-isal": "isal"}


def test_the_conda_environment_pins_every_dependency_that_jobs_have():
    *conda, pip = yaml.safe_load((ROOT / "envs/prsflow.yaml").read_text())["dependencies"]
    pins = {
        PYPI_NAMES.get(name, name): pin
        for name, pin in (re.split(r" ?=+", line) for line in conda + pip["pip"])
    }
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    specifiers = {
        requirement.name: requirement.specifier for requirement in map(Requirement, project["dependencies"])
    }
    assert set(pins) - {"python", "pip"} == set(specifiers) - FOR_THE_LAUNCHER
    assert [name for name in pins if name in specifiers and pins[name] not in specifiers[name]] == []


def test_the_config_reference_is_current():
    for name, text in render_reference_files().items():
        assert (ROOT / "config" / name).read_text() == text, "Run `make docs`."


def test_snakemake_finds_nothing_to_lint(tmp_path):
    assert "Congratulations" in run_command(
        tmp_path, "-s", ROOT / "Snakefile", "--lint", program=BIN / "snakemake"
    )


def test_every_link_between_the_docs_is_alive():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("*/README.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
