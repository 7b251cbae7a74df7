"""Fit the GWAS's null models once, for all shards. No input of this step holds a target outcome."""

from typing import Literal, Self

from prsflow.steps.base import GenotypeFiles, Job, StepParameters, StudyContext


class Parameters(StepParameters):
    genotypes: GenotypeFiles
    model: Literal["auto", "mixed", "fixed"]
    seed: int
    tuned_traits: list[str]
    """The traits that are also analysed in the discovery set alone."""

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        requirements = context.requirements
        return cls(
            genotypes=context.genotypes,
            model=context.study.gwas.model,
            seed=context.study.seed,
            tuned_traits=[trait for trait in requirements.gwas_traits if trait in requirements.tuning_traits],
        )


def run(parameters: Parameters, job: Job) -> None:
    """The models are keyed by trait, fit index and set: `discovery`, or `training`."""
    from prsflow.methods.association import fit_association_model

    analyses = {}
    for trait, fits in job.load_merged("training").items():
        for fit_index, fit in enumerate(fits):
            analyses[trait, fit_index, "training"] = fit.data
            if trait in parameters.tuned_traits:
                analyses[trait, fit_index, "discovery"] = fit.discovery
    genotypes, variant_indices = parameters.genotypes.open(), job.load("variant_indices")
    models = {
        key: fit_association_model(
            genotypes,
            variant_indices,
            data,
            model=parameters.model,
            seed=parameters.seed,
            threads=job.threads,
        )
        for key, data in analyses.items()
    }
    job.save(models=models)
