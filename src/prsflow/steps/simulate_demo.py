"""Simulate the demo's cohort."""

from pathlib import Path
from typing import Self

from prsflow.steps.base import Job, StepParameters, StudyContext


class Parameters(StepParameters):
    """The cohort is the same whatever the config."""

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        return cls()


def run(parameters: Parameters, job: Job) -> None:
    from prsflow.simulate.cohort import simulate_cohort

    simulate_cohort(Path(job.output[0]).parent, people=8_000, variants=20_000, seed=1, threads=job.threads)
