"""Test each external GWAS for overlap with the target set. It reads target outcomes, and feeds no score."""

from pathlib import Path
from typing import Self

from prsflow.methods.settings import select_ensemble_members
from prsflow.steps.base import GenotypeFiles, Job, StepParameters, StudyContext


class Parameters(StepParameters):
    genotypes: GenotypeFiles
    sources: dict[str, list[tuple[str, str, str]]]
    """By trait, each GWAS's key in the matched statistics, its score and its file name."""
    ensembles: dict[str, dict[str, list[str]]]
    """By trait, the members of each ensemble."""

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        sources, ensembles = {}, {}
        for trait in context.study.traits:
            scores = context.study.get_scores(trait)
            sources[trait] = [
                (key, gwas.score, Path(gwas.sumstats.path).name)
                for key, gwas in context.study.external_gwas.items()
                if gwas.score in scores
            ]
            members = list(select_ensemble_members(scores))
            ensembles[trait] = {name: members for name, score in scores.items() if score.is_ensemble}
        return cls(genotypes=context.genotypes, sources=sources, ensembles=ensembles)


def run(parameters: Parameters, job: Job) -> None:
    from prsflow.domain.results import concat_tables
    from prsflow.evaluation.overlap import GwasStatistics, evaluate_overlap

    genotypes, variant_indices = parameters.genotypes.open(), job.load("variant_indices")
    statistics, results = job.load_merged("statistics"), []
    for target in job.load_all("targets"):
        name = target.trait.name
        if sources := [
            GwasStatistics(score, label, statistics[key]) for key, score, label in parameters.sources[name]
        ]:
            ensembles = parameters.ensembles[name]
            results.append(
                evaluate_overlap(genotypes, variant_indices, target.trait, sources, ensembles, job.threads)
            )
    job.save(results=concat_tables(results))
