"""Fit one trait's weights by every method. No input of this step holds a target outcome."""

from pathlib import Path
from typing import Self

from prsflow.methods.settings import ScoreSettings, select_fit_inputs
from prsflow.steps.base import GenotypeFiles, Job, StepParameters, StudyContext, get_trait_key


class Parameters(StepParameters):
    genotypes: GenotypeFiles
    trait: str
    scores: dict[str, ScoreSettings]
    seed: int

    @classmethod
    def from_study_by_wildcard(cls, context: StudyContext) -> dict[str, Self]:
        study = context.study
        return {
            get_trait_key(trait): cls(
                genotypes=context.genotypes,
                trait=trait,
                scores={
                    name: score.model_copy(update={"traits": None})
                    for name, score in select_fit_inputs(study.get_scores(trait)).items()
                },
                seed=study.seed,
            )
            for trait in context.requirements.fitted_traits
        }

    @property
    def paths(self) -> list[str]:
        return [*super().paths, *(score.annotations for score in self.scores.values() if score.annotations)]


def run(parameters: Parameters, job: Job) -> None:
    import pandas as pd

    from prsflow.harmonization.inputs import read_annotations
    from prsflow.ld.matrix import open_ld
    from prsflow.methods.fitting import fit_trait_weights

    shards = list(job.load_all("gwas"))
    keys = list(shards[0]) if shards else []
    genotypes, statistics = parameters.genotypes.open(), job.load_merged("statistics")
    ld_paths = [Path(path) for path in job.input.gwas_ld]
    external_ld = {
        key: open_ld([path for path in ld_paths if path.name.startswith(f"{file_index}.")])
        for key, file_index in job.load_merged("gwas_ld_indices").items()
        if key in statistics
    }
    annotations = {
        name: read_annotations(Path(score.annotations), genotypes.variants, genotypes.genome)
        for name, score in parameters.scores.items()
        if score.annotations
    }
    weights, results = fit_trait_weights(
        parameters.trait,
        scores=parameters.scores,
        seed=parameters.seed,
        genotypes=genotypes,
        ld=open_ld([Path(path) for path in job.input.ld]),
        passing_indices=job.load("variant_indices"),
        fits=job.load_merged("training").get(parameters.trait),
        gwas={key: pd.concat([shard.pop(key) for shard in shards], ignore_index=True) for key in keys},
        external_statistics=statistics,
        external_ld=external_ld,
        annotations=annotations,
        external_weights={name: fits[0] for (_, name), fits in job.load_merged("weights").items()},
        threads=job.threads,
    )
    job.save(weights=weights, results=results)
