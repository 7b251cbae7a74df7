"""A change reruns what depends on it and nothing else, and how a study is run changes no byte."""

import json
import os
import shutil

import numpy as np
import pytest

from tests.studies import (
    list_differences,
    make_small_study,
    parse_steps,
    read_metric,
    read_results,
    read_table,
    run_command,
    run_study,
)

EVALUATION = {
    "Bootstrap",
    "Metrics, intervals and comparisons",
    "Writing the tables",
    "Drawing the figures and writing the report",
}


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory, small_cohort):
    directory = tmp_path_factory.mktemp("study")
    config = make_small_study(small_cohort)
    output_text = run_study(directory, config)
    return directory, config, output_text


@pytest.fixture
def study(tmp_path, finished_study):
    """A copy of the finished study, with its files' times."""
    shutil.copytree(finished_study[0], tmp_path, dirs_exist_ok=True)
    return tmp_path, finished_study[1]


def test_a_run_ends_with_its_headline_and_an_unchanged_one_does_nothing(study, finished_study):
    again = run_study(*study)
    assert "GWAS" in parse_steps(finished_study[2])
    assert parse_steps(again) == set()
    assert "height" in again
    assert finished_study[2].endswith(again)
    assert again.endswith("Report: out/report.html\n")


def test_the_number_of_bootstrap_jobs_changes_no_table_and_reruns_no_gwas(study):
    directory, config = study
    before = read_results(directory / "out")
    for jobs in (3, 8):
        changed = config | {"bootstrap": {"replicates": 50, "jobs": jobs}}
        assert parse_steps(run_study(directory, changed, "out/tables/metrics.tsv")) < EVALUATION
        assert (directory / f"out/logs/bootstrap.{jobs - 1}.log").exists()
        assert list_differences(before, read_results(directory / "out")) == []


@pytest.mark.studies
def test_a_study_runs_again_from_its_provenance_on_other_cores_and_shards(study):
    directory, _ = study
    record = json.loads((directory / "out/provenance.json").read_text())
    assert len(record["inputs"]) == 4
    output_text = run_command(
        directory, "run", "out/provenance.json", "--cores", 1, "--config", "output=again", "shards=2"
    )
    assert "GWAS, shard 1" in output_text
    assert "checksum differs" not in output_text
    assert list_differences(read_results(directory / "out"), read_results(directory / "again")) == []


def test_exported_weights_give_the_studys_scores(study, small_cohort):
    directory, _ = study
    files = sorted(directory.glob("out/weights/*"))
    run_command(
        directory, "score", *files, "--genotypes", small_cohort / "cohort.bed", "--output", "scores.tsv"
    )
    expected, applied = (
        read_table(directory, "out/individuals/scores.tsv.gz"),
        read_table(directory, "scores.tsv"),
    )
    assert sorted(applied) == sorted(expected)
    for column in expected.columns[1:]:
        np.testing.assert_allclose(applied[column], expected[column], atol=1e-6 * expected[column].std())


@pytest.mark.studies
def test_changed_settings_are_noticed_without_snakemakes_records_and_old_results_go(study):
    directory, config = study
    shutil.rmtree(directory / ".snakemake")
    scores = {"fixed": {"method": "clump_threshold", "p": 0.01, "r2": 0.2}}
    completed = parse_steps(run_study(directory, config | {"scores": scores}))
    assert "Quality control, kinship and principal components" not in completed
    assert [path.name for path in directory.glob("out/weights/*")] == ["height.fixed.txt.gz"]
    assert not (directory / "out/tables/ensemble.tsv").exists()
    assert set(read_table(directory, "out/tables/metrics.tsv")["score"]) == {"fixed"}
    assert set(read_table(directory, "out/individuals/samples.tsv")["set"]) == {"discovery", "target"}


def test_an_input_replaced_by_an_older_file_is_noticed(tmp_path, reference):
    samples = read_table(reference, "quantitative.tsv.gz").head(500)
    config = {
        "samples": "samples.tsv",
        "traits": {"pheno": {"type": "quantitative"}},
        "scores": {"prs": {"column": "prs"}},
    }
    effects = []
    for sign, time in ((1, 2e9), (-1, 1e9)):
        samples.assign(prs=sign * samples["prs"]).to_csv(tmp_path / "samples.tsv", sep="\t", index=False)
        os.utime(tmp_path / "samples.tsv", (time / 2, time / 2))
        run_study(tmp_path, config, "out/tables/metrics.tsv")
        effects.append(read_metric(tmp_path / "out", "beta_per_sd", "full")["estimate"])
    assert effects[0] == pytest.approx(-effects[1])


def test_the_metadata_beside_summary_statistics_is_an_input(study):
    directory, config = study
    shutil.copy(directory / "out/gwas/height.tsv.gz", directory)
    config = config | {"scores": {"external": {"method": "bayes", "sumstats": "height.tsv.gz"}}}
    for build in ("GRCh37", "GRCh38"):
        (directory / "height.tsv.gz-meta.yaml").write_text(f"genome_assembly: {build}\n")
        assert "Matching the summary statistics" in run_study(
            directory, config, "out/matching/external.tsv.gz"
        )


def test_a_file_that_prsflow_did_not_write_is_never_touched(study):
    directory, config = study
    for output, name in (("out", "figures/mine.png"), ("other", "report.html"), ("third", "logs/notes.txt")):
        mine = directory / output / name
        mine.parent.mkdir(parents=True, exist_ok=True)
        mine.write_text("mine")
        assert name in run_study(directory, config | {"output": output, "seed": 2}, succeeds=False)
        assert mine.read_text() == "mine"


@pytest.mark.studies
def test_traits_keep_their_intervals_when_their_order_changes_midway(tmp_path, reference):
    config = {"samples": str(reference / "quantitative.tsv.gz"), "scores": {"prs": {"column": "prs"}}}
    config |= {"bootstrap": {"replicates": 20}}
    traits = {name: {"type": "quantitative"} for name in ("pheno", "age")}
    run_study(tmp_path, config | {"traits": traits}, "out/tables/metrics.tsv")
    before = read_metric(tmp_path / "out", "r2", "incremental", trait="pheno")
    config |= {"traits": dict(reversed(traits.items())), "quantiles": 5}
    for target in ("out/individuals/scores.tsv.gz", "out/tables/metrics.tsv"):
        run_study(tmp_path, config, target)
    assert read_metric(tmp_path / "out", "r2", "incremental", trait="pheno").equals(before)
