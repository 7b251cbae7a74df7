"""`prsflow evaluate`: a study of score columns, with the workflow's outputs and without Snakemake."""

from typing import Any

from prsflow.api.evaluation import build_column_study, evaluate_columns
from prsflow.config.loading import build_provenance, compute_checksums
from prsflow.config.output_paths import OutputPaths
from prsflow.config.ownership import acquire_output_directory, identify_evaluation, remove_outdated_work
from prsflow.config.validation import split_without_genotypes
from prsflow.core.diagnostics import format_diagnostics, print_messages
from prsflow.evaluation.joining import sum_score_shards
from prsflow.io.output_directory import validate_input_locations
from prsflow.io.phenotypes.reading import read_phenotypes
from prsflow.io.tables.writing import write_table
from prsflow.steps.gather_scores import build_scores_table
from prsflow.steps.write_report import write_report_files
from prsflow.steps.write_tables import write_result_tables


def evaluate_table(threads: int, **options: Any) -> None:
    study = build_column_study("prsflow evaluate", **options)
    outputs, phenotypes = OutputPaths(study), read_phenotypes(study.phenotype_settings, None)
    cohort, sample_ids = split_without_genotypes(study, phenotypes), phenotypes.samples["IID"]
    target, _ = cohort.select_target_data(phenotypes, options["trait"], phenotypes.scores)
    validate_input_locations(outputs.directory, study.input_paths)
    acquire_output_directory(study, identify_evaluation(study))
    print_messages(*format_diagnostics(phenotypes.tables.diagnostics, "info"))
    print_messages(
        f"Evaluating {len(target):,} samples, with {study.bootstrap.replicates:,} bootstrap replicates"
    )
    results = evaluate_columns(study, phenotypes, cohort, threads)

    print_messages("Writing the tables, the figures and the report")
    remove_outdated_work(study)
    for stale_path in [*(outputs / "work").rglob("*.pkl"), outputs / "work/summary.txt"]:
        stale_path.unlink(missing_ok=True)  # A workflow that ran here must not reuse these results.
    scores = build_scores_table(
        sample_ids, sum_score_shards(study.pairs, phenotypes, []), study.sample_filter
    )
    write_table(cohort.to_table(sample_ids), outputs / "individuals/samples.tsv")
    write_table(scores, outputs / "individuals/scores.tsv.gz", threads=threads)
    write_result_tables(study, results)
    provenance = build_provenance(study.model_dump(), compute_checksums(study.input_paths, threads))
    print(write_report_files(study, results, provenance, threads))
    print(f"Report: {outputs / 'report.html'}")
