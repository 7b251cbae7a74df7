"""End-to-end timings of the commands that have no peer."""

from collections.abc import Iterator

from benchmarks.speed.harness import SMALL, Harness, Timing
from benchmarks.speed.inputs import (
    Cohort,
    read_tsv,
    write_external_statistics,
    write_first_sample,
    write_scored_samples,
)
from benchmarks.speed.scoring import time_prsflow_scores
from benchmarks.speed.stages import COVARIATES, TRAITS
from benchmarks.speed.study import include_job_memory, run_study, write_config
from benchmarks.speed.tables import print_header, print_row
from prsflow.core.random import create_random_stream
from prsflow.io.tables.writing import write_table

DEMO, RERUN = "The demo", "The demo again, with nothing to do"
TARGET_SECONDS = {DEMO: 20, RERUN: 3}
TRAIT_COUNT, SCORE_COUNT = 20, 100
Timings = Iterator[tuple[str, Timing]]


def print_table(harness: Harness) -> None:
    print_header("Command", "Seconds", "Target", "Peak MB")
    for time_commands in (
        _time_startup,
        _time_evaluation,
        _time_external_inputs,
        _time_prediction,
        _time_studies,
    ):
        for name, timing in time_commands(harness):
            limit = TARGET_SECONDS.get(name)
            target = f"{limit} s, {'met' if timing.seconds < limit else 'MISSED'}" if limit else ""
            print_row(name, f"{timing.seconds:.2f}", target, f"{timing.megabytes:,.0f}")


def _time_startup(harness: Harness) -> Timings:
    cohort = Cohort.from_shape(harness, harness.size.main)
    yield "`--help`", harness.time_prsflow("--help")
    yield f"`check`, {cohort.shape}", harness.time_prsflow("check", write_config(cohort, "checked"))
    timing = harness.time_prsflow("run", stale_paths=[harness.output_directory / "results"])
    yield DEMO, include_job_memory(timing, harness.output_directory / "results/demo")
    yield RERUN, harness.time_prsflow("run")


def _time_evaluation(harness: Harness) -> Timings:
    small_count, large_count = harness.size.evaluation_sample_counts
    for sample_count, name in [*((small_count, name) for name in TRAITS), (large_count, "t2d")]:
        trait = dict(TRAITS[name])
        options = {"trait": trait.pop("column", name), "score": "score", "covariates": ",".join(COVARIATES)}
        arguments = [f"--{key}={value}" for key, value in (options | trait).items()]
        output = harness.output_directory / "evaluated"
        timing = harness.time_prsflow(
            "evaluate",
            write_scored_samples(harness, sample_count),
            *arguments,
            "-o",
            output,
            stale_paths=[output],
        )
        yield f"`evaluate`, {trait['type']}, {sample_count:,} samples", timing
    yield (
        f"`prsflow.evaluate()`, binary, {small_count:,} samples",
        harness.time_stage("notebook", write_scored_samples(harness, small_count)),
    )


def _time_external_inputs(harness: Harness) -> Timings:
    cohort = Cohort.from_shape(harness, harness.size.main)
    for count in (1, SCORE_COUNT):
        yield (
            f"`score`, {count} at once, {cohort.shape}",
            time_prsflow_scores(cohort, cohort.bed_path, count)[0],
        )
    row_count = harness.size.sumstats_row_count
    timing = harness.time_stage("matching", cohort.bed_path, write_external_statistics(cohort, row_count))
    yield f"Matching {row_count:,} rows of summary statistics, with the log", timing


def _time_prediction(harness: Harness) -> Timings:
    cohort = Cohort.from_shape(harness, harness.size.main)
    run_study(cohort, "trained", traits={"t2d": TRAITS["t2d"]})
    for sample_count, path in ((1, write_first_sample(cohort)), (cohort.shape.sample_count, cohort.bed_path)):
        inputs = ("--genotypes", path, "--samples", cohort.directory / "phenotypes.tsv")
        timing = harness.time_prsflow("predict", "trained/model.zip", *inputs, "--output", "predicted.tsv")
        yield f"`predict`, {cohort.shape._replace(sample_count=sample_count)}", timing


def _time_studies(harness: Harness) -> Timings:
    cohort = Cohort.from_shape(harness, SMALL)
    for name, trait in TRAITS.items():
        yield f"`run`, one {trait['type']} trait, {SMALL}", run_study(cohort, name, traits={name: trait})
    phenotypes = read_tsv(cohort.directory / "phenotypes.tsv")
    rng = create_random_stream(harness.seed, "traits")
    noisy_traits = {
        f"trait{n}": phenotypes["height"] + rng.normal(0, 3, len(phenotypes)) for n in range(TRAIT_COUNT)
    }
    write_table(phenotypes.assign(**noisy_traits), harness.output_directory / "many.tsv")
    timing = run_study(
        cohort, "many", samples="many.tsv", traits={name: {"type": "quantitative"} for name in noisy_traits}
    )
    yield f"`run`, {TRAIT_COUNT} quantitative traits, {SMALL}", timing
