"""Join the sample tables, split the cohort, and write each trait's training data."""

from typing import Self

from prsflow.domain.settings import PhenotypeSettings, SplitSettings
from prsflow.steps.base import GenotypeFiles, Job, StepParameters, StudyContext, save_pickle


class Parameters(StepParameters):
    genotypes: GenotypeFiles
    phenotypes: PhenotypeSettings
    split: SplitSettings
    needs_discovery: bool
    needs_tuning: bool
    can_tune_from_statistics: bool
    overlap_files: list[str]
    training_traits: list[str]
    is_human: bool
    seed: int

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        study, requirements = context.study, context.requirements
        return cls(
            genotypes=context.genotypes,
            phenotypes=study.training_phenotype_settings,
            split=study.split,
            needs_discovery=bool(requirements.gwas_traits),
            needs_tuning=bool(requirements.tuning_traits),
            can_tune_from_statistics=requirements.can_tune_from_statistics,
            overlap_files=study.overlap_files,
            training_traits=requirements.training_traits,
            is_human=study.is_human,
            seed=study.seed,
        )

    @property
    def paths(self) -> list[str]:
        return [*super().paths, *self.overlap_files]


def run(parameters: Parameters, job: Job) -> None:
    from prsflow.cohort.membership import build_cohort, get_sex_groups, validate_x_dosages
    from prsflow.io.phenotypes.reading import read_phenotypes
    from prsflow.io.tables.writing import write_table

    samples = parameters.genotypes.read_samples()
    phenotypes = read_phenotypes(parameters.phenotypes, samples)
    has_undeclared_sex = samples is not None and not samples["sex"].any()
    if has_undeclared_sex and (sex_groups := get_sex_groups(phenotypes)) is not None:
        validate_x_dosages(parameters.genotypes.open(), sex_groups)
    cohort = build_cohort(
        phenotypes,
        job.load("structure"),
        split=parameters.split,
        needs_discovery=parameters.needs_discovery,
        needs_tuning=parameters.needs_tuning,
        can_tune_from_statistics=parameters.can_tune_from_statistics,
        overlap_files=parameters.overlap_files,
        id_column=parameters.phenotypes.sample_filter.id_column,
        is_human=parameters.is_human,
        seed=parameters.seed,
    )
    for trait in parameters.phenotypes.traits:
        cohort.select_target_data(phenotypes, trait, {})  # An unusable target stops the study before any fit.
    for trait, path in zip(parameters.training_traits, job.output.training, strict=True):
        save_pickle(path, {trait: cohort.select_training_data(phenotypes, trait)})
    write_table(cohort.to_table(phenotypes.samples["IID"]), job.output.samples)
    job.save(cohort=cohort)
