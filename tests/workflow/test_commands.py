"""The entry points: commands, a notebook, plain Snakemake and a module."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import prsflow
from prsflow.io.genotypes.opening import open_genotypes
from tests.io.genotypes.files import write_genotypes
from tests.studies import (
    BIN,
    ROOT,
    list_differences,
    make_small_study,
    read_metric,
    read_results,
    read_table,
    run_command,
    run_study,
    write_config,
)


def write_vcf(path, genotypes, rows):
    calls = np.array(["0/0", "0/1", "1/1", "./."])[
        genotypes.read(rows).to_dense(np.full(len(rows), 3)).astype(int)
    ]
    lines = ["##fileformat=VCFv4.2", *(f"##contig=<ID={number}>" for number in (1, 2, 3))]
    lines += ['##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">']
    lines += ["\t".join(["#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT", *genotypes.samples["IID"]])]
    for variant, variant_calls in zip(genotypes.variants.iloc[rows].itertuples(), calls, strict=True):
        site = [
            variant.chromosome,
            str(variant.position),
            variant.id,
            variant.other_allele,
            variant.effect_allele,
        ]
        lines.append("\t".join([*site, ".", ".", ".", "GT", *variant_calls]))
    path.write_text("\n".join(lines) + "\n")


def test_a_csv_a_vcf_and_a_scoring_file_become_a_report_in_three_commands(tmp_path, small_cohort):
    genotypes, weights = open_genotypes([small_cohort / "cohort.bed"]), small_cohort / "published.txt.gz"
    write_vcf(tmp_path / "cohort.vcf", genotypes, np.arange(len(genotypes.variants)))
    read_table(small_cohort, "phenotypes.tsv")[["IID", "age", "sex", "t2d"]].to_csv(
        tmp_path / "samples.csv", index=False
    )
    run_command(tmp_path, "init", "samples.csv", "cohort.vcf", weights)
    assert "No problem" in run_command(tmp_path, "check", "config.yaml")
    run_command(tmp_path, "run", "config.yaml")
    assert read_metric(tmp_path / "results/study", "auc", "score")["ci_low"] > 0.5
    run_command(tmp_path, "score", weights, "--genotypes", small_cohort / "cohort.bed", "--output", "bed.tsv")
    from_vcf = read_table(tmp_path, "results/study/individuals/scores.tsv.gz")
    np.testing.assert_allclose(from_vcf.iloc[:, 1], read_table(tmp_path, "bed.tsv")["published"], atol=1e-8)


@pytest.mark.studies
def test_a_reference_panel_may_count_other_alleles_in_another_order(tmp_path, small_cohort):
    genotypes = open_genotypes([small_cohort / "cohort.bed"])
    write_vcf(tmp_path / "panel.vcf", genotypes, np.arange(len(genotypes.variants)))
    header, *sites = (tmp_path / "panel.vcf").read_text().rsplit("\n", len(genotypes.variants) + 1)[:-1]
    for number in range(0, len(sites), 2):
        cells = sites[number].replace("0/0", "x").replace("1/1", "0/0").replace("\tx", "\t1/1").split("\t")
        sites[number] = "\t".join([*cells[:3], cells[4], cells[3], *cells[5:]])
    (tmp_path / "panel.vcf").write_text(
        "\n".join([header, *sorted(sites, key=lambda site: -int(site[0]))]) + "\n"
    )
    scores = {"ct": {"method": "clump_threshold", "p": 0.05, "r2": 0.2}}
    run_study(tmp_path, make_small_study(small_cohort, scores=scores), "out/gwas/height.tsv.gz")
    external = {"bayes": {"method": "bayes", "sumstats": "out/gwas/height.tsv.gz"}}
    actual = []
    for panel in ([], "panel.vcf"):
        config = {
            "output": "external",
            "genotypes": str(small_cohort / "cohort.bed"),
            "scores": external,
            "ld_reference": panel,
        }
        run_study(tmp_path, config, "external/individuals/scores.tsv.gz")
        actual.append(read_table(tmp_path, "external/individuals/scores.tsv.gz")["bayes"])
    assert actual[0].corr(actual[1]) > 0.999


HOSTILE_NAMES = {"pheno": "a/b {x}", "prs": "=1+1", "age": "$(touch x)", "sex": "<b>"}


@pytest.fixture(scope="module")
def hostile_study(tmp_path_factory, reference):
    """A study whose names and paths would all do harm if they were taken for anything but text."""
    directory = tmp_path_factory.mktemp("odd")
    samples = read_table(reference, "binary.tsv.gz").sample(800, random_state=0).rename(columns=HOSTILE_NAMES)
    samples.to_csv(directory / "my {people} $(touch x).csv", index=False)
    config = {
        "output": "my $(touch x) 'results'",
        "samples": "my {people} $(touch x).csv",
        "covariates": [HOSTILE_NAMES["age"]],
    }
    config |= {
        "traits": {HOSTILE_NAMES["pheno"]: {"type": "binary"}},
        "scores": {HOSTILE_NAMES["prs"]: {"column": HOSTILE_NAMES["prs"]}},
    }
    config |= {"groups": [HOSTILE_NAMES["sex"]], "bootstrap": {"replicates": 50}}
    run_command(
        directory,
        "-s",
        ROOT / "Snakefile",
        "--cores",
        2,
        "--configfile",
        write_config(directory, config),
        program=BIN / "snakemake",
    )
    return directory, config, samples


def test_names_and_paths_stay_text(hostile_study):
    directory, config, _ = hostile_study
    assert not (directory / "x").exists()
    assert set(read_table(directory / config["output"], "tables/metrics.tsv")["score"]) == {"'=1+1"}
    assert "&lt;b&gt;" in (directory / config["output"] / "report.html").read_text()


def test_the_command_and_the_function_give_the_workflows_numbers(hostile_study):
    directory, config, samples = hostile_study
    options = {
        "trait": HOSTILE_NAMES["pheno"],
        "type": "binary",
        "score": HOSTILE_NAMES["prs"],
        "covariates": HOSTILE_NAMES["age"],
        "groups": HOSTILE_NAMES["sex"],
        "replicates": 50,
    }
    run_command(
        directory,
        "evaluate",
        config["samples"],
        "--output",
        "direct",
        *(f"--{key}={value}" for key, value in options.items()),
    )
    assert (
        list_differences(read_results(directory / config["output"]), read_results(directory / "direct")) == []
    )
    evaluation = prsflow.evaluate(samples, **options)
    columns = ["estimate", "ci_low", "ci_high"]
    pd.testing.assert_frame_equal(
        evaluation.metrics[columns], read_table(directory, "direct/tables/metrics.tsv")[columns]
    )
    assert HOSTILE_NAMES["pheno"] in repr(evaluation)


def test_evaluate_does_not_replace_a_finished_study(hostile_study):
    directory, config, _ = hostile_study
    expected = read_results(directory / config["output"])
    options = ["--trait", HOSTILE_NAMES["pheno"], "--type", "binary", "--score", HOSTILE_NAMES["prs"]]
    arguments = ["evaluate", config["samples"], *options, "--output", config["output"]]
    assert "another study" in run_command(directory, *arguments, succeeds=False)
    assert list_differences(expected, read_results(directory / config["output"])) == []


def test_a_config_in_utf_16_runs_and_keeps_its_output_directory(tmp_path, reference):
    read_table(reference, "quantitative.tsv.gz").head(300).to_csv(tmp_path / "größe.csv", index=False)
    text = "output: out\nsamples: größe.csv\ntraits: {pheno: {type: quantitative}}\n"
    text += "scores: {prs: {column: prs}}\n"
    (tmp_path / "study.yaml").write_text(text, encoding="utf-16")
    run_command(tmp_path, "run", "study.yaml", "out/individuals/samples.tsv")
    (tmp_path / "study.yaml").write_text(f"{text}covariates: age\n", encoding="utf-8")
    assert "No problem" in run_command(tmp_path, "check", "study.yaml")


def test_a_directory_named_default_does_not_stop_a_run(tmp_path):
    (tmp_path / "default").mkdir()
    assert "write_report" in run_command(tmp_path, "run", "--dry-run")


def test_snakemake_writes_its_report(hostile_study):
    run_command(hostile_study[0], "run", "study.yaml", "--report", "all.html")
    assert "paired comparisons" in (hostile_study[0] / "all.html").read_text()


@pytest.mark.studies
def test_the_workflow_serves_as_a_module(tmp_path, hostile_study):
    directory, config, _ = hostile_study
    write_config(tmp_path, {"prs": config | {"output": "out", "samples": str(directory / config["samples"])}})
    (tmp_path / "Snakefile").write_text(
        f'configfile: "study.yaml"\nmodule prsflow:\n    snakefile: "{ROOT}/Snakefile"\n'
        '    config: config["prs"]\n'
        "use rule * from prsflow as prs_*\n"
    )
    run_command(tmp_path, "--cores", 2, program=BIN / "snakemake")
    assert list_differences(read_results(directory / config["output"]), read_results(tmp_path / "out")) == []


def test_help_loads_no_numerical_library():
    code = "import sys, prsflow.cli.main; assert not {'numpy', 'pydantic', 'snakemake'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_commands_do_not_overwrite_the_users_files(tmp_path, small_cohort):
    (tmp_path / "config.yaml").write_text("mine")
    assert "exists already" in run_command(tmp_path, "init", succeeds=False)
    assert "not empty" in run_command(tmp_path, "simulate", "--output", ".", succeeds=False)
    scoring = ["score", "config.yaml", "--genotypes", small_cohort / "cohort.bed", "--output", "config.yaml"]
    assert "would be overwritten" in run_command(tmp_path, *scoring, succeeds=False)
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_genotype_files_that_the_shell_expanded_are_not_taken_for_weights(tmp_path):
    scoring = ["score", "weights.txt", "--genotypes", "chr1.bed", "chr2.bed", "--output", "scores.tsv"]
    assert "chr2.bed is a genotype file" in run_command(tmp_path, *scoring, succeeds=False)


def test_missing_calls_that_few_samples_must_impute_stop_the_command(tmp_path):
    write_genotypes(tmp_path / "two.bed", np.array([[1.0, 0], [np.nan, 2]]))
    (tmp_path / "weights.txt").write_text("rs1 A 0.5\nrs2 A 0.25\n")
    arguments = ["score", "weights.txt", "--genotypes", "two.bed", "--output", "scores.tsv"]
    assert "missing_calls: impute" in run_command(tmp_path, *arguments, succeeds=False)
    run_command(tmp_path, *arguments, "--missing-calls", "impute")
    assert read_table(tmp_path, "scores.tsv")["weights"].tolist() == [1.0, 0.5]


def test_a_reference_panel_that_lacks_many_variants_gives_a_warning(tmp_path, small_cohort):
    genotypes = open_genotypes([small_cohort / "cohort.bed"])
    write_vcf(tmp_path / "panel.vcf", genotypes, np.arange(len(genotypes.variants) // 10))
    scores = {"ct": {"method": "clump_threshold", "p": 0.05, "r2": 0.2}}
    config = make_small_study(small_cohort, scores=scores, ld_reference="panel.vcf")
    assert "Warning (height): `ld_reference` has" in run_study(tmp_path, config)


def test_the_function_excludes_overlapping_samples(tmp_path, reference):
    samples = read_table(reference, "quantitative.tsv.gz").head(600)
    samples["ID"].head(250).to_csv(tmp_path / "used.txt", index=False)
    options = {"overlap": str(tmp_path / "used.txt"), "replicates": 20}
    assert set(prsflow.evaluate(samples, "pheno", "quantitative", "prs", **options).metrics["n"]) == {350}
