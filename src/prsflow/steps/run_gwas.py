"""The study's own GWAS on one shard of the variants, for every trait and fit."""

from typing import Self

from prsflow.steps.base import GenotypeFiles, Job, StepParameters, StudyContext, save_pickle


class Parameters(StepParameters):
    genotypes: GenotypeFiles
    shard_count: int
    traits: list[str]

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        return cls(
            genotypes=context.genotypes,
            shard_count=context.shard_count,
            traits=context.requirements.gwas_traits,
        )


def run(parameters: Parameters, job: Job) -> None:
    """Each trait's file holds its statistics by fit index and by set: `discovery`, or `training`."""
    from prsflow.gwas.association import scan_models

    models = job.load("models")
    genotypes = parameters.genotypes.open()
    variant_indices = genotypes.select_shard(
        job.load("variant_indices"), job.shard_index, parameters.shard_count
    )
    tables = scan_models(genotypes, variant_indices, list(models.values()), job.threads)
    for trait, path in zip(parameters.traits, job.output.statistics, strict=True):
        save_pickle(
            path, {key[1:]: table for key, table in zip(models, tables, strict=True) if key[0] == trait}
        )
