"""Compute the checksums of the genotype files for provenance.json."""

from typing import Self

from prsflow.config.loading import compute_checksums
from prsflow.steps.base import Job, StepParameters, StudyContext


class Parameters(StepParameters):
    files: list[str]

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        return cls(
            files=list(
                dict.fromkeys(
                    [
                        *context.genotypes.paths,
                        *context.ld_reference.paths,
                        *context.reference.paths,
                        *(path for panel in context.gwas_panels.values() for path in panel.paths),
                    ]
                )
            )
        )

    @property
    def paths(self) -> list[str]:
        return self.files


def run(parameters: Parameters, job: Job) -> None:
    job.save(checksums=compute_checksums(parameters.files, job.threads))
