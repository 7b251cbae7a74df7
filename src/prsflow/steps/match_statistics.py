"""Harmonise one file of external summary statistics with the cohort's variants, and write its log."""

from functools import partial
from typing import Self

from prsflow.core.files import to_file_name
from prsflow.domain.settings import SampleFilter
from prsflow.io.sumstats.metadata import SummaryStatisticsInput
from prsflow.steps.base import GenotypeFiles, Job, StepParameters, StudyContext


class Parameters(StepParameters):
    genotypes: GenotypeFiles
    sample_filter: SampleFilter
    genome_build: str | None
    chains: list[str]
    key: str
    score: str
    sumstats: SummaryStatisticsInput
    min_coverage: float

    @classmethod
    def from_study_by_wildcard(cls, context: StudyContext) -> dict[str, Self]:
        study = context.study
        return {
            to_file_name(key): cls(
                genotypes=context.genotypes,
                sample_filter=study.sample_filter,
                genome_build=study.genome_build,
                chains=study.chains,
                key=key,
                score=gwas.score,
                sumstats=gwas.sumstats,
                min_coverage=gwas.min_coverage,
            )
            for key, gwas in study.external_gwas.items()
        }

    @property
    def paths(self) -> list[str]:
        return [*super().paths, *self.chains]


def run(parameters: Parameters, job: Job) -> None:
    from prsflow.harmonization.sumstats import harmonize_sumstats
    from prsflow.io.phenotypes.ids import compute_filter_mask
    from prsflow.io.tables.writing import write_table

    genotypes = parameters.genotypes.open()
    sample_mask = compute_filter_mask(parameters.sample_filter, genotypes.samples["IID"])
    match = harmonize_sumstats(
        parameters.sumstats,
        genotypes.variants,
        partial(genotypes.compute_moments, sample_mask=sample_mask, threads=job.threads),
        genome=genotypes.genome,
        genome_build=parameters.genome_build,
        chains=parameters.chains,
        min_coverage=parameters.min_coverage,
        threads=job.threads,
    )
    write_table(match.log, job.output.log, threads=job.threads)
    job.save(
        statistics={parameters.key: match.statistics},
        results=match.tables.with_labels(score=parameters.score),
    )
