"""Find, in seconds, every error that can be detected without a pass over the genotypes."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from prsflow.cohort.membership import Cohort, build_cohort
from prsflow.config.study import Study
from prsflow.core.random import create_random_stream
from prsflow.domain.results import ResultTables, ValidationReport, concat_tables
from prsflow.evaluation.target import validate_design
from prsflow.io.genotypes.paths import expand_paths
from prsflow.io.phenotypes.ids import compute_filter_mask, read_ids
from prsflow.io.phenotypes.reading import read_phenotypes
from prsflow.io.phenotypes.table import PhenotypeTable
from prsflow.io.scoring_files.catalog import ScoringFileInput, is_catalog_id
from prsflow.io.sumstats.metadata import SummaryStatisticsInput
from prsflow.methods.settings import validate_tuning_set

if TYPE_CHECKING:
    from prsflow.domain.genotypes.dataset import Genotypes
    from prsflow.io.genotypes.opening import ValidatedFiles


def check_study(study: Study) -> ResultTables:
    """Raise one `InputError` with all errors, or return diagnostics on how the inputs were interpreted."""
    report, samples, genotypes, phenotype_results = ValidationReport(), None, None, None

    @cache  # Several settings may name the same files.
    def check_genotypes(*patterns: str) -> ValidatedFiles:
        from prsflow.io.genotypes.opening import validate_files

        return validate_files(expand_paths(patterns), study.genotype_options)

    if study.ld_reference:
        with report.collect_errors():
            check_genotypes(*study.ld_reference)
    if study.genotypes:
        with report.collect_errors():
            samples, genotypes = check_genotypes(*study.genotypes)
    if study.reference and study.reference.genotypes:
        from prsflow.io.phenotypes.labels import read_population_labels

        with report.collect_errors():
            panel_samples = check_genotypes(*study.reference.genotypes).samples
            read_population_labels(study.reference.labels, panel_samples["IID"])
    for name, inputs in _list_external_inputs(study).items():
        for file_input in inputs:
            with report.collect_errors():
                report.add_tables(_check_external_file(file_input).with_labels(score=name))
    for gwas in study.external_gwas.values():
        if gwas.ld_reference:
            with report.collect_errors():
                check_genotypes(*gwas.ld_reference)
    for name, score in study.scores.items():
        if score.annotations:
            from prsflow.harmonization.inputs import open_annotations

            with report.collect_errors():
                open_annotations(Path(score.annotations))
        if score.model:
            with report.collect_errors():
                _check_model(study, name, score.model)
        if score.overlap_file:
            with report.collect_errors():
                read_ids(Path(score.overlap_file))
    for key, path in {"qc.variants": study.qc.variants, "fasta": study.fasta}.items():
        if path and not Path(path).is_file():
            report.errors.append(f"`{key}` names {path}, which is not a file. Check its path.")
    if samples is not None and not report.errors:
        with report.collect_errors():
            report.add_tables(_check_variants(study, genotypes))
            _check_genome_builds(study, genotypes, report)
    if study.samples or samples is not None:
        with report.collect_errors():
            phenotypes = read_phenotypes(study.phenotype_settings, samples)
            phenotype_results = phenotypes.tables
            _check_sets(study, phenotypes, report)
    report.raise_errors()
    return concat_tables([phenotype_results, report.tables])


def split_without_genotypes(study: Study, phenotypes: PhenotypeTable) -> Cohort:
    """Split the cohort by its declared families, without quality control, kinship or PCs."""
    requirements = study.requirements
    return build_cohort(
        phenotypes,
        None,
        split=study.split,
        needs_discovery=bool(requirements.gwas_traits),
        needs_tuning=bool(requirements.tuning_traits),
        can_tune_from_statistics=requirements.can_tune_from_statistics,
        overlap_files=study.overlap_files,
        id_column=study.id_column,
        is_human=study.is_human,
        seed=study.seed,
    )


def _check_variants(study: Study, genotypes: Genotypes | None) -> ResultTables:
    """Fail if quality control would leave no variant, where the files open quickly enough to tell."""
    requirements = study.requirements
    if genotypes is None or not (requirements.gwas_traits or requirements.sumstats_scores):
        return ResultTables()
    from prsflow.qc import validate_variant_qc

    validate_variant_qc(
        genotypes, compute_filter_mask(study.sample_filter, genotypes.samples["IID"]), study.qc
    )
    return ResultTables(*genotypes.diagnostics)


def _list_external_inputs(study: Study) -> dict[str, list[SummaryStatisticsInput | ScoringFileInput]]:
    """Return each score's files of weights or summary statistics."""
    return {
        name: [score.scoring_file_input]
        if score.weights
        else [gwas.sumstats for gwas in study.external_gwas.values() if gwas.score == name]
        for name, score in study.scores.items()
        if score.weights or score.sumstats
    }


def _check_external_file(file_input: SummaryStatisticsInput | ScoringFileInput) -> ResultTables:
    from prsflow.harmonization.inputs import validate_scoring_file, validate_sumstats

    if isinstance(file_input, ScoringFileInput):
        return ResultTables(validate_scoring_file(file_input))
    return ResultTables(validate_sumstats(file_input))


def _check_genome_builds(study: Study, genotypes: Genotypes | None, report: ValidationReport) -> None:
    """Download the chain files that the jobs will need, and match a sample of each file's rows."""
    inputs = [
        (name, file_input)
        for name, file_inputs in _list_external_inputs(study).items()
        for file_input in file_inputs
        if not is_catalog_id(file_input.path)
    ]
    if not (inputs or study.chains):
        return
    from prsflow.harmonization.inputs import prepare_chains, validate_genome_build

    paths, options = expand_paths(study.genotypes), study.genotype_options
    file_inputs = [file_input for _, file_input in inputs]
    prepare_chains(file_inputs, paths, options, study.genome_build, study.chains, genotypes)
    if genotypes is None:
        return
    for name, file_input in inputs:
        with report.collect_errors():
            diagnostics = validate_genome_build(file_input, genotypes, study.genome_build, study.chains)
            report.add_tables(ResultTables(*diagnostics).with_labels(score=name))


def _check_model(study: Study, score: str, path: str) -> None:
    from prsflow.prediction.files import select_score
    from prsflow.prediction.model import read_model

    model = read_model(path)
    for trait in (trait for trait, name in study.pairs if name == score):
        select_score(model, path, trait, study.traits.get(trait))


def _check_sets(study: Study, phenotypes: PhenotypeTable, report: ValidationReport) -> None:
    cohort, requirements = split_without_genotypes(study, phenotypes), study.requirements
    if study.pc_count:  # The PCs are not known yet, but each raises the size that a set must have.
        shape = (len(phenotypes.samples), study.pc_count)
        cohort = replace(cohort, pcs=create_random_stream(study.seed, "check").normal(size=shape))
    settings = study.phenotype_settings
    for trait in study.traits:
        with report.collect_errors():
            columns = {name: phenotypes.scores[name] for name in settings.get_score_columns(trait)}
            validate_design(cohort.select_target_data(phenotypes, trait, columns)[0])
            fits = (
                cohort.select_training_data(phenotypes, trait)
                if trait in requirements.training_traits
                else []
            )
            for fit in fits if trait in requirements.tuning_traits else []:
                validate_tuning_set(fit.tuning)
