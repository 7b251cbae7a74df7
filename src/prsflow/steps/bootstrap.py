"""Fit one shard of the bootstrap replicates of every trait."""

from typing import Self

from prsflow.steps.base import Job, StepParameters, StudyContext


class Parameters(StepParameters):
    replicate_count: int
    job_count: int
    seed: int
    traits: list[str]

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        study = context.study
        return cls(
            replicate_count=study.bootstrap.replicates,
            job_count=study.bootstrap.jobs,
            seed=study.seed,
            traits=list(study.traits),
        )


def run(parameters: Parameters, job: Job) -> None:
    from prsflow.evaluation.bootstrap import run_bootstrap

    replicates = {
        target.trait.name: run_bootstrap(
            target,
            replicate_count=parameters.replicate_count,
            job_index=job.shard_index,
            job_count=parameters.job_count,
            seed=parameters.seed,
            threads=job.threads,
        )
        for target in job.load_all("targets")
    }
    job.save(replicates=replicates)
