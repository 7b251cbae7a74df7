"""The demo on Slurm, in conda environments and from an installed package, against the local run."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest

from tests.studies import (
    BIN,
    ROOT,
    list_differences,
    make_small_study,
    read_results,
    read_table,
    run_command,
    write_config,
)

UV = ROOT / ".tools/bin/uv"


def assert_tables_agree(output, demo):
    """Other builds of the libraries may round differently, and so swap two samples that are nearly tied.

    One such pair moves an AUC or C-index by a whole step: about 1e-5 in the demo's smallest group.
    """
    for name in ("metrics", "quantiles", "comparisons", "pitfalls"):
        actual, expected = (read_table(directory, f"tables/{name}.tsv") for directory in (output, demo))
        counts_pairs = (
            expected.get("metric", pd.Series("", expected.index)).str.contains("auc|c_index|uno_c").to_numpy()
        )
        assert len(actual) == len(expected)
        for rows, step in ((~counts_pairs, 1e-6), (counts_pairs, 1e-4)):
            pd.testing.assert_frame_equal(actual[rows], expected[rows], rtol=1e-5, atol=step)


def run_on_slurm(directory, arguments="", *, succeeds=True):
    """Return the output of `prsflow run --slurm`, and the state and the comment of each submitted job."""
    script = (
        f"'{BIN}/prsflow' run {arguments} --slurm --max-threads 2; status=$?; "
        "squeue --states=all --noheader --format='%T %k' > jobs.txt; exit $status"
    )
    with tempfile.TemporaryDirectory() as state:
        Path(state).chmod(0o755)  # munge wants its socket in a directory that everyone can enter.
        command = (ROOT / "tests/workflow/slurm-up.sh", state, "bash", "-c", script)
        output_text = run_command(directory, *command, program="bash", succeeds=succeeds)
    return output_text, (directory / "jobs.txt").read_text().splitlines()


@pytest.mark.slurm
def test_a_failed_group_is_retried_and_prints_only_the_cause(tmp_path, small_cohort):
    # Only the fit finds that `qc.variants` leaves the second GWAS without a variant.
    variants = pd.read_csv(
        small_cohort / "cohort.bim", sep="\t", names=["CHR", "SNP", "CM", "BP", "A1", "A2"]
    )
    statistics = variants.drop(columns="CM").assign(BETA=0.01 - 0.02 * (variants.index % 2), SE=0.02, N=5_000)
    statistics[:1_000].to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    statistics[1_000:].to_csv(tmp_path / "b.tsv", sep="\t", index=False)
    (tmp_path / "ids.txt").write_text("\n".join(variants["SNP"][:1_000]))
    scores = {"joint": {"method": "bayes", "sumstats": ["a.tsv", "b.tsv"]}}
    config = make_small_study(small_cohort, scores=scores, qc={"variants": "ids.txt"})
    output_text, jobs = run_on_slurm(
        tmp_path, f"{write_config(tmp_path, config)} --retries 1", succeeds=False
    )
    assert [job.split()[0] for job in jobs] == ["FAILED", "FAILED"]
    assert output_text.count("Error") == output_text.count("GWAS 2 of `sumstats`") == 1
    assert "stopped without finishing" not in output_text


@pytest.mark.slurm
def test_the_demo_on_slurm_is_four_jobs_and_gives_the_local_tables(tmp_path, demo):
    _, jobs = run_on_slurm(tmp_path)
    assert [job.split()[0] for job in jobs] == ["COMPLETED"] * 4
    assert sum("rule_bootstrap" in job for job in jobs) == 2
    assert list_differences(read_results(demo), read_results(tmp_path / "results/demo")) == []


@pytest.mark.conda
def test_the_demo_in_conda_gives_the_local_tables_and_borrows_no_package(tmp_path, demo):
    run_command(tmp_path, "run", "--sdm", "conda")
    assert ".snakemake/conda" in (tmp_path / "results/demo/logs/run_gwas.0.log").read_text()
    assert_tables_agree(tmp_path / "results/demo", demo)

    (package,) = {path.resolve() for path in tmp_path.glob(".snakemake/conda/*/lib/*/site-packages/PIL")}
    package.rename(tmp_path / "removed")
    again = [BIN / "prsflow", "run", "--sdm", "conda", "--forcerun", "write_report"]
    failed = subprocess.run(again, cwd=tmp_path, capture_output=True, text=True)
    assert failed.returncode == 1
    assert "No module named 'PIL'" in failed.stderr


@pytest.mark.package
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_runs_the_demo_anywhere(tmp_path, demo, source):
    environment, empty = tmp_path / "my environment", tmp_path / "my study"
    empty.mkdir()
    run_command(tmp_path, "venv", "--python", sys.executable, environment, program=UV)
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_command(ROOT, "build", "--wheel", "--out-dir", tmp_path, program=UV)
        (package,) = tmp_path.glob("*.whl")
    run_command(
        tmp_path, "pip", "install", "--compile-bytecode", "--python", environment, package, program=UV
    )
    if source == "git":
        # A read-only install, even for root: nobody can make a directory where a file is.
        (cache,) = environment.glob("lib/*/site-packages/prsflow/__pycache__")
        cache.rename(tmp_path / "moved")
        cache.touch()
    run_command(
        empty,
        "run",
        program=environment / "bin/prsflow",
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")},
    )
    assert any(tmp_path.glob("cache/prsflow/kernels-*/*/*.nbc")) == (source == "git")
    assert_tables_agree(empty / "results/demo", demo)
