"""Measure what incorrect analyses would claim. It reads target outcomes on purpose, and feeds no score."""

from typing import Self

from prsflow.domain.settings import PhenotypeSettings
from prsflow.steps.base import GenotypeFiles, Job, StepParameters, StudyContext


class Parameters(StepParameters):
    genotypes: GenotypeFiles
    phenotypes: PhenotypeSettings
    traits: list[str]
    seed: int

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        return cls(
            genotypes=context.genotypes,
            phenotypes=context.study.training_phenotype_settings,
            traits=context.requirements.gwas_traits,
            seed=context.study.seed,
        )


def run(parameters: Parameters, job: Job) -> None:
    from prsflow.domain.traits import TARGET
    from prsflow.io.phenotypes.reading import read_phenotypes
    from prsflow.pitfalls import audit_pitfalls

    genotypes, cohort = parameters.genotypes.open(), job.load("cohort")
    phenotypes = read_phenotypes(parameters.phenotypes, parameters.genotypes.read_samples())
    traits = [cohort.select_trait(phenotypes, trait, cohort.included_mask) for trait in parameters.traits]
    target_mask = cohort.sets_by_fit[0] == TARGET  # Under cross-validation, the first fold.
    results = audit_pitfalls(
        genotypes, job.load("variant_indices"), traits, target_mask, parameters.seed, job.threads
    )
    job.save(results=results)
