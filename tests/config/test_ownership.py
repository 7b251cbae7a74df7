"""Which runs may write to an output directory that holds results."""

import json

import pytest

from prsflow.config.loading import parse_study
from prsflow.config.ownership import (
    acquire_output_directory,
    identify_evaluation,
    identify_workflow,
    validate_owner,
)
from prsflow.core.errors import InputError

SETTINGS = {
    "output": "out",
    "samples": "samples.tsv",
    "traits": {"y": {"type": "binary"}},
    "scores": {"prs": {"column": "prs"}},
}
OTHER_TRAIT = {"traits": {"z": {"type": "binary"}}}


@pytest.fixture(autouse=True)
def finished_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = parse_study(SETTINGS)
    acquire_output_directory(study, identify_workflow(study, ["first.yaml"]))
    record = {"config": study.model_dump(), "versions": {}, "inputs": {}}
    (tmp_path / "out/provenance.json").write_text(json.dumps(record))


def validate_run(config_paths, **changes):
    study = parse_study(SETTINGS | changes)
    validate_owner(study, identify_workflow(study, config_paths))


@pytest.mark.parametrize(
    ("config_paths", "changes"),
    [
        (["first.yaml"], OTHER_TRAIT),
        (["first.yaml", "overrides.yaml"], {"seed": 2}),
        (["renamed.yaml"], {}),
        (["out/provenance.json"], {"seed": 2}),
    ],
)
def test_the_owner_may_edit_rename_or_replay_its_study_and_no_other_config_may(config_paths, changes):
    validate_run(config_paths, **changes)
    with pytest.raises(InputError, match=r"another study \(../first.yaml\).*`output`"):
        validate_run(["second.yaml"], **changes | {"covariates": ["age"]})


def test_evaluate_does_not_replace_a_study():
    study = parse_study(SETTINGS | {"seed": 2})
    with pytest.raises(InputError, match="another study"):
        validate_owner(study, identify_evaluation(study))


def test_a_directory_without_an_owner_record_goes_to_a_study_that_loses_nothing(tmp_path):
    (tmp_path / "out/.prsflow-study").unlink()
    validate_run(["second.yaml"], covariates=["age"])
    with pytest.raises(InputError, match="another study"):
        validate_run(["second.yaml"], **OTHER_TRAIT)


def test_a_directory_without_results_is_free(tmp_path):
    with pytest.raises(InputError, match="another study"):
        validate_run(["second.yaml"], **OTHER_TRAIT)
    (tmp_path / "out/provenance.json").unlink()
    validate_run(["second.yaml"], **OTHER_TRAIT)
