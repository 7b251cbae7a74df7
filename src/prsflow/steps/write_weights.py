"""Export each score's final weights as a PGS Catalog scoring file."""

from pathlib import Path
from typing import Self

from prsflow.config.output_paths import OutputPaths
from prsflow.steps.base import GenotypeFiles, Job, StepParameters, StudyContext, describe_final_fit


class Parameters(StepParameters):
    genotypes: GenotypeFiles
    genome_build: str | None
    pairs: list[tuple[str, str]]
    """The trait and the score of each output."""

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        study = context.study
        return cls(
            genotypes=context.genotypes,
            genome_build=study.genome_build,
            pairs=list(OutputPaths(study).weights),
        )


def run(parameters: Parameters, job: Job) -> None:
    from prsflow.io.scoring_files.writer import write_scoring_file

    variants = parameters.genotypes.open().variants
    for fitted_weights in job.load_all("weights"):
        for (trait, score), path in zip(parameters.pairs, job.output.files, strict=True):
            if fits := fitted_weights.get((trait, score)) or fitted_weights.get((None, score)):
                write_scoring_file(
                    Path(path),
                    fits[-1],
                    variants,
                    name=score,
                    trait=trait,
                    genome_build=parameters.genome_build,
                    comment=describe_final_fit(len(fits)),
                    threads=job.threads,
                )
