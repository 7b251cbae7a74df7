"""Compute calibration, absolute risk, the curves and the clinical analyses of every trait."""

from typing import Self

from prsflow.steps.base import Job, StepParameters, StudyContext


class Parameters(StepParameters):
    seed: int
    replicate_count: int
    traits: list[str]
    """Their order is that of the tables' rows."""

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        study = context.study
        return cls(seed=study.seed, replicate_count=study.bootstrap.replicates, traits=list(study.traits))


def run(parameters: Parameters, job: Job) -> None:
    from prsflow.domain.results import concat_tables
    from prsflow.evaluation.clinical.analysis import evaluate_clinical
    from prsflow.evaluation.risk.analysis import evaluate_risk

    seed, threads, results = parameters.seed, job.threads, []
    for target in job.load_all("targets"):
        results.append(evaluate_risk(target, seed=seed, threads=threads))
        results.append(
            evaluate_clinical(target, replicate_count=parameters.replicate_count, seed=seed, threads=threads)
        )
    job.save(results=concat_tables(results))
