"""Runs that are killed, run out of disk, or meet one another."""

import os
import resource
import signal
import subprocess

import pytest

from tests.studies import (
    BIN,
    list_differences,
    make_small_study,
    read_results,
    run_command,
    run_study,
    write_config,
)

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module")
def reference_results(tmp_path_factory, small_cohort):
    directory = tmp_path_factory.mktemp("undisturbed")
    run_study(directory, make_small_study(small_cohort))
    return read_results(directory / "out") | {"report": (directory / "out/report.html").read_bytes()}


def assert_same(output, reference_results):
    assert (
        list_differences(
            reference_results, read_results(output) | {"report": (output / "report.html").read_bytes()}
        )
        == []
    )
    assert list(output.rglob(".unfinished-*")) == []


def start_run(directory, config, until, *options):
    """A run in a process group of its own, once it has announced the step `until`."""
    run = subprocess.Popen(
        [BIN / "prsflow", "run", config, *options],
        cwd=directory,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    assert any(until in line for line in run.stdout)
    return run


@pytest.mark.parametrize("seconds", [0, 0.6])
def test_a_run_killed_at_every_stage_ends_with_the_same_result(
    tmp_path, small_cohort, reference_results, seconds
):
    config = write_config(tmp_path, make_small_study(small_cohort))
    for rule, step in {
        "count_genotypes": "Counting",
        "split_cohort": "Joining the sample",
        "run_gwas": "] GWAS",
        "learn_weights": "Fitting",
        "gather_scores": "Joining the scores",
        "evaluate_scores": "Metrics",
        "write_report": "Drawing",
    }.items():
        # The previous run may have finished this step before it was killed.
        with start_run(tmp_path, config, step, "--forcerun", rule) as run:
            with pytest.raises(subprocess.TimeoutExpired):
                run.wait(seconds)
            os.killpg(run.pid, signal.SIGKILL)
    run_command(tmp_path, "run", config)
    assert_same(tmp_path / "out", reference_results)


@pytest.mark.parametrize("size_limit", [100, 30_000, 300_000])
def test_a_run_that_cannot_write_says_so_and_can_be_finished(
    tmp_path, small_cohort, reference_results, size_limit, monkeypatch
):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python would cut its own caches short.

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit))

    output_text = run_study(tmp_path, make_small_study(small_cohort), succeeds=False, preexec_fn=limit_files)
    assert "space" in output_text
    run_study(tmp_path, make_small_study(small_cohort))
    assert_same(tmp_path / "out", reference_results)


def test_a_live_run_keeps_its_lock_while_another_study_runs_beside_it(
    tmp_path, small_cohort, reference_results
):
    config = write_config(tmp_path, make_small_study(small_cohort))
    with start_run(tmp_path, config, "Counting") as live:
        assert "Another run" in run_command(tmp_path, "run", config, succeeds=False)
        run_command(tmp_path, "run", config, "--config", "output=other")
        live.communicate()
    assert live.returncode == 0
    assert_same(tmp_path / "out", reference_results)
    assert list_differences(read_results(tmp_path / "out"), read_results(tmp_path / "other")) == []
