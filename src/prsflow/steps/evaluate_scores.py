"""Compute the metrics, their intervals and the comparisons between scores."""

from typing import Self

from prsflow.steps.base import Job, StepParameters, StudyContext


class Parameters(StepParameters):
    quantile_count: int
    traits: list[str]
    """Their order is that of the tables' rows."""

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        return cls(quantile_count=context.study.quantiles, traits=list(context.study.traits))


def run(parameters: Parameters, job: Job) -> None:
    from prsflow.domain.results import concat_tables
    from prsflow.evaluation.suite import evaluate_target

    shards, results = list(job.load_all("replicates")), []
    for target in job.load_all("targets"):
        replicates = [shard[target.trait.name] for shard in shards]
        results.append(
            evaluate_target(target, replicates, quantile_count=parameters.quantile_count, threads=job.threads)
        )
    job.save(results=concat_tables(results))
