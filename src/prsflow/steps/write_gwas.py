"""Export a trait's final GWAS as GWAS-SSF, and summarise it for the report."""

from pathlib import Path
from typing import Self

from prsflow.steps.base import GenotypeFiles, Job, StepParameters, StudyContext, describe_final_fit


class Parameters(StepParameters):
    genotypes: GenotypeFiles
    genome_build: str | None
    min_cell_count: int

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        return cls(
            genotypes=context.genotypes,
            genome_build=context.study.genome_build,
            min_cell_count=context.study.min_cell_count,
        )


def run(parameters: Parameters, job: Job) -> None:
    import pandas as pd

    from prsflow.gwas.ssf import write_gwas
    from prsflow.gwas.summary import summarize_gwas

    (fits,) = job.load("training").values()
    genotypes, trait = parameters.genotypes.open(), fits[-1].data
    statistics = pd.concat(
        [shard[len(fits) - 1, "training"] for shard in job.load_all("shards")], ignore_index=True
    )
    write_gwas(
        Path(job.output.table),
        statistics,
        genotypes.variants,
        genome=genotypes.genome,
        trait=trait,
        genome_build=parameters.genome_build,
        min_cell_count=parameters.min_cell_count,
        note=describe_final_fit(len(fits)),
        threads=job.threads,
    )
    summary = summarize_gwas(
        statistics, genotypes.variants, genome=genotypes.genome, case_count=trait.outcome.case_count
    )
    job.save(results=summary.with_labels(trait=trait.name))
