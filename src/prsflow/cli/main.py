"""The command line. Each command imports what it needs when called, so that --help is instant."""

import gc
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from prsflow import __version__
from prsflow.core.diagnostics import print_messages
from prsflow.core.errors import InputError, handle_input_errors
from prsflow.core.parallel import configure_process, count_available_cores
from prsflow.core.progress import report_progress

app = typer.Typer(
    help="How well does a polygenic score really predict?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Threads = Annotated[int | None, Option("--threads", "--cores", min=1, help="Default: all cores.")]
Seed = Annotated[int, Option(min=0, help="The seed of every random choice.")]


def _create_columns_option(help_text: str) -> object:
    return Option(metavar="A,B", help=help_text)


def _split_names(values: list[str] | None) -> list[str]:
    return [name.strip() for value in values or () for name in value.split(",") if name.strip()]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"prsflow {__version__}")
        raise typer.Exit


@app.callback()
def _configure(
    context: typer.Context,
    _version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    configure_process()
    context.with_resource(report_progress(f"prsflow {context.invoked_subcommand}"))


@app.command(
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    options_metavar="[CONFIG] [SNAKEMAKE OPTIONS AND TARGETS]",
)
def run(
    context: typer.Context,
    slurm: Annotated[bool, Option("--slurm", help="Submit the jobs to Slurm.")] = False,
) -> None:
    """Run a study on all cores. With no CONFIG, run the simulated demo."""
    from prsflow.workflow.preloading import start_job_server

    if not slurm:  # The server's imports overlap with those of Snakemake.
        context.with_resource(start_job_server())
    from prsflow.cli.run import run_workflow

    if not run_workflow(context.args, slurm=slurm):
        raise typer.Exit(1)


@app.command()
def init(
    files: Annotated[
        list[Path] | None, Argument(help="Genotypes, sample tables, statistics and weights.")
    ] = None,
    output: Annotated[Path, Option("--output", "-o", help="The config to write.")] = Path("config.yaml"),
) -> None:
    """Write a commented config template, filled in from FILES."""
    from prsflow.config.template.rendering import render_config_template
    from prsflow.core.files import write_text

    if output.exists():
        raise InputError(f"{output} exists already. Remove it, or name another file with --output.")
    write_text(output, render_config_template(files or []))
    print_messages(f"Wrote {output}. Review the lines marked Guess; then run: prsflow run {output}")


@app.command()
def check(config: Annotated[Path, Argument(help="The study's config.")]) -> None:
    """Check a config and its inputs in seconds, and list all problems."""
    from prsflow.cli.check import check_config

    check_config(config)


@app.command()
def evaluate(
    table: Annotated[list[str], Argument(help="A table of samples, or several to join by ID.")],
    trait: Annotated[str, Option(help="The column of values, case status or event status.")],
    type: Annotated[str, Option(help="quantitative, binary or survival.")],
    score: Annotated[list[str], _create_columns_option("The score columns. The first is the headline.")],
    output: Annotated[str, Option("--output", "-o", help="A new or empty directory.")],
    covariates: Annotated[list[str] | None, _create_columns_option("Columns to adjust for.")] = None,
    categorical: Annotated[
        list[str] | None, _create_columns_option("Covariates whose numbers are codes.")
    ] = None,
    groups: Annotated[
        list[str] | None, _create_columns_option("Also evaluate within these columns' levels.")
    ] = None,
    prevalence: Annotated[float | None, Option(help="Binary: the population prevalence.")] = None,
    time: Annotated[str | None, Option(help="Survival: the column of follow-up times.")] = None,
    entry: Annotated[str | None, Option(help="Survival: the column of entry times.")] = None,
    competing: Annotated[str | None, Option(help="Survival: the column of competing events.")] = None,
    horizon: Annotated[float | None, Option(help="Survival: the time at which to state risk.")] = None,
    exclude_prevalent: Annotated[
        bool, Option("--exclude-prevalent", help="Survival: exclude prevalent cases.")
    ] = False,
    transform: Annotated[str | None, Option(help="Quantitative: log, inverse_normal or none.")] = None,
    strata: Annotated[str | None, Option(help="The column of matched sets or centres.")] = None,
    sample_weights: Annotated[str | None, Option(help="The column of sampling weights.")] = None,
    baseline_risk: Annotated[str | None, Option(help="The column of an existing clinical risk.")] = None,
    risk_thresholds: Annotated[list[str] | None, _create_columns_option("Cut-offs of that risk.")] = None,
    interactions: Annotated[
        list[str] | None, _create_columns_option("Covariates along which the effect is tested.")
    ] = None,
    missing_values: Annotated[
        list[str] | None, _create_columns_option("Codes that mean missing; '' or [] for none.")
    ] = None,
    overlap: Annotated[
        str | None, Option(help="Sample overlap with the scores' training data: none, unknown or an ID file.")
    ] = None,
    id_column: Annotated[str | None, Option(help="The column of IDs, if it has an unusual name.")] = None,
    keep: Annotated[str | None, Option(help="A file of the IDs to use.")] = None,
    remove: Annotated[str | None, Option(help="A file of IDs to exclude.")] = None,
    autosomes: Annotated[
        int | None, Option(help="Declares another species, whose FIDs may be large families.")
    ] = None,
    quantiles: Annotated[int | None, Option(help="Groups in the quantile table. Default: 10.")] = None,
    quantile_reference: Annotated[str | None, Option(help="lowest, the default, or middle.")] = None,
    min_cell_count: Annotated[
        int | None, Option(help="Smaller counts stay inside individuals/. Default: 10.")
    ] = None,
    replicates: Annotated[int | None, Option(help="Bootstrap replicates. Default: 1000.")] = None,
    seed: Seed = 1,
    threads: Threads = None,
) -> None:
    """Evaluate scores that are columns of TABLE, without a config."""
    options = dict(locals())
    from prsflow.cli.evaluate import evaluate_table

    for name in ("score", "covariates", "categorical", "groups", "risk_thresholds", "interactions"):
        options[name] = _split_names(options[name])
    if missing_values is not None:
        options["missing_values"] = _split_names([value.strip("[]") for value in missing_values])
    evaluate_table(
        samples=options.pop("table"), threads=options.pop("threads") or count_available_cores(), **options
    )


@app.command()
def meta(
    directories: Annotated[list[Path], Argument(help="The output directories of two or more studies.")],
    output: Annotated[Path, Option("--output", "-o", help="A new or empty directory.")],
) -> None:
    """Pool finished studies in a random-effects meta-analysis."""
    from prsflow.cli.meta import run_meta_analysis

    run_meta_analysis(directories, output)


@app.command()
def score(
    weights: Annotated[list[str], Argument(help="Scoring files, or PGS Catalog IDs.")],
    genotypes: Annotated[list[str], Option(help="A genotype file, or a path with {chrom}. May be repeated.")],
    output: Annotated[Path, Option("--output", "-o", help="The table to write; gzipped if it ends in .gz.")],
    min_coverage: Annotated[float, Option(min=0, max=1, help="Stop if less of a score is matched.")] = 0.75,
    genome_build: Annotated[str | None, Option(help="The genotypes' build: GRCh37 or GRCh38.")] = None,
    chains: Annotated[list[str] | None, Option(help="A chain file for a liftover. May be repeated.")] = None,
    columns: Annotated[
        list[str] | None,
        Option(
            metavar="ROLE=NAME", help="A column of the files, as effect_weight=beta_auto. May be repeated."
        ),
    ] = None,
    autosomes: Annotated[
        int | None, Option(min=1, help="The number of autosomes, if the genome is not human.")
    ] = None,
    fasta: Annotated[str | None, Option(help="The reference, for sites that a sequencing VCF omits.")] = None,
    missing_calls: Annotated[
        Literal["impute", "reference"] | None,
        Option(case_sensitive=False, help="reference: for VCFs merged from variant-only files."),
    ] = None,
    logs: Annotated[Path | None, Option(help="A directory for a per-variant log of each match.")] = None,
    threads: Threads = None,
) -> None:
    """Apply WEIGHTS to genotypes: IID, then one column of raw sums per file."""
    from prsflow.cli.score import score_files
    from prsflow.domain.settings import GenotypeOptions

    if genome_build not in (None, "GRCh37", "GRCh38"):
        raise InputError(f"--genome-build is GRCh37 or GRCh38, not '{genome_build}'.")
    threads = threads or count_available_cores()
    score_files(
        weights,
        genotypes,
        output,
        min_coverage=min_coverage,
        genome_build=genome_build,
        columns=columns or (),
        chains=chains or (),
        options=GenotypeOptions(autosome_count=autosomes, fasta=fasta, missing_calls=missing_calls),
        logs=logs,
        threads=threads,
    )


@app.command()
def predict(
    model: Annotated[Path, Argument(help="A study's model.zip.")],
    genotypes: Annotated[list[str], Option(help="A genotype file, or a path with {chrom}. May be repeated.")],
    output: Annotated[Path, Option("--output", "-o", help="The table to write; gzipped if it ends in .gz.")],
    samples: Annotated[Path | None, Option(help="A table of covariates. Default: average over them.")] = None,
    id_column: Annotated[str | None, Option(help="The column of IDs in --samples.")] = None,
    report: Annotated[Path | None, Option(help="A directory for a one-page summary of each sample.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace pages in --report.")] = False,
    min_coverage: Annotated[
        float | None, Option(min=0, max=1, help="The fraction of a score that a sample must have.")
    ] = None,
    genome_build: Annotated[str | None, Option(help="The genotypes' build: GRCh37 or GRCh38.")] = None,
    chains: Annotated[list[str] | None, Option(help="A chain file for a liftover. May be repeated.")] = None,
    fasta: Annotated[str | None, Option(help="The reference, for sites that a sequencing VCF omits.")] = None,
    missing_calls: Annotated[
        Literal["impute", "reference"] | None,
        Option(case_sensitive=False, help="reference: for VCFs merged from variant-only files."),
    ] = None,
    threads: Threads = None,
) -> None:
    """Apply MODEL to new samples: each one's score, percentile, and risk or expected value."""
    from prsflow.cli.predict import predict_samples

    predict_samples(
        model,
        output,
        report,
        overwrite,
        genotypes=genotypes,
        samples=samples,
        id_column=id_column,
        min_coverage=min_coverage,
        genome_build=genome_build,
        chains=chains or (),
        fasta=fasta,
        missing_calls=missing_calls,
        threads=threads or count_available_cores(),
    )


@app.command()
def simulate(
    output: Annotated[Path, Option("--output", "-o", help="A new or empty directory.")] = Path("simulated"),
    sample_count: Annotated[int, Option("--people", min=20, max=5_000_000)] = 8_000,
    variants: Annotated[int, Option(min=100, max=50_000_000)] = 20_000,
    heritability: Annotated[float, Option(min=0, max=0.9)] = 0.4,
    causal_share: Annotated[
        float | None, Option(min=0, max=1, help="The fraction of causal variants. Default: 0.02.")
    ] = None,
    missing: Annotated[
        float | None, Option(min=0, max=0.5, help="The fraction of missing calls. Default: 0.01.")
    ] = None,
    relatives: Annotated[
        float | None, Option(min=0, max=0.4, help="Related pairs per sample. Default: 0.02.")
    ] = None,
    multi_ancestry: Annotated[
        bool, Option("--multi-ancestry", help="Write a two-ancestry study with three GWAS and its config.")
    ] = False,
    seed: Seed = 1,
    threads: Threads = None,
) -> None:
    """Write a cohort with three traits whose truth is known."""
    from prsflow.simulate.cohort import simulate_cohort
    from prsflow.simulate.study import simulate_study

    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(
            f"{output} is not empty, and its files might be overwritten. Name a new directory with --output."
        )
    options: dict[str, Any] = {"people": sample_count, "variants": variants, "heritability": heritability}
    options |= {"seed": seed, "threads": threads or count_available_cores()}
    overrides: dict[str, Any] = {"causal_share": causal_share, "missing": missing, "relatives": relatives}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if multi_ancestry and overrides:
        raise InputError(
            f"--{next(iter(overrides)).replace('_', '-')} does not apply to --multi-ancestry. Remove it."
        )
    (simulate_study if multi_ancestry else simulate_cohort)(output, **options, **overrides)
    print_messages(f"Wrote {sample_count:,} people and {variants:,} variants to {output}")


def main() -> None:
    try:
        with handle_input_errors():
            app()
    finally:
        gc.freeze()  # Skips the collection at exit, which takes 0.1 s.
