"""Apply other studies' model files to the cohort, without refitting anything."""

from dataclasses import replace
from pathlib import Path
from typing import Self

from prsflow.domain.settings import PhenotypeSettings
from prsflow.steps.base import GenotypeFiles, Job, StepParameters, StudyContext


class Parameters(StepParameters):
    genotypes: GenotypeFiles
    phenotypes: PhenotypeSettings
    pairs: list[tuple[str, str]]
    model_paths: dict[str, str]
    min_coverages: dict[str, float]
    genome_build: str | None
    chains: list[str]

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        study = context.study
        scores = {name: score for name, score in study.scores.items() if score.model}
        return cls(
            genotypes=context.genotypes,
            phenotypes=study.phenotype_settings,
            pairs=[pair for pair in study.pairs if pair[1] in scores],
            model_paths={name: str(score.model) for name, score in scores.items()},
            min_coverages={name: score.min_coverage for name, score in scores.items()},
            genome_build=study.genome_build,
            chains=study.chains,
        )

    @property
    def paths(self) -> list[str]:
        return [*super().paths, *self.model_paths.values(), *self.chains]


def run(parameters: Parameters, job: Job) -> None:
    """A sample that a model gives no prediction has no score either, and so leaves the target set."""
    import numpy as np
    import pandas as pd

    from prsflow.core.errors import InputError
    from prsflow.domain.results import ResultTables, concat_tables
    from prsflow.io.genotypes.opening import read_samples
    from prsflow.io.phenotypes.ids import compute_filter_mask
    from prsflow.prediction.files import predict_files, read_covariates, select_score
    from prsflow.prediction.model import read_model

    settings, files = parameters.phenotypes, parameters.genotypes
    sample_ids = read_samples(list(map(Path, files.files)))["IID"]
    is_excluded = ~compute_filter_mask(settings.sample_filter, sample_ids)
    tables = [read_covariates(path, settings.sample_filter.id_column) for path in settings.samples]
    covariates = pd.concat(tables, axis=1).replace(settings.missing_values or [], "") if tables else None
    scores, predictions, results = {}, {}, []
    for name, path in parameters.model_paths.items():
        model, traits = read_model(path), [trait for trait, score in parameters.pairs if score == name]
        selected = [
            replace(
                select_score(model, path, trait, settings.traits.get(trait)),
                trait=trait,
                name=name,
                min_coverage=parameters.min_coverages[name],
            )
            for trait in traits
        ]
        output = predict_files(
            replace(model, scores=selected),
            files.files,
            covariates,
            genome_build=parameters.genome_build,
            chains=parameters.chains,
            options=files.options,
            threads=job.threads,
        )
        results.append(ResultTables(*(replace(diagnostic, score=name) for diagnostic in output.diagnostics)))
        for score in selected:
            rows = output.table[output.table["trait"] == score.trait].set_index("IID").reindex(sample_ids)
            is_missing = is_excluded | rows["prediction" if score.outcome else "raw"].isna().to_numpy()
            if is_missing.all():
                raise InputError(
                    f"{path} gives no sample a prediction of '{score.trait}': {rows['reason'].mode()[0]}. "
                    "Check `genome_build` and `min_coverage`, or evaluate that study's weights with "
                    "`weights`."
                )
            scores[score.trait, name] = np.where(is_missing, np.nan, rows["raw"])
            if score.outcome:
                values = np.where(is_missing, np.nan, rows["prediction"])
                predictions[score.trait, name] = (values, score.outcome.horizon)
    job.save(scores=scores, predictions=predictions, results=concat_tables(results))
