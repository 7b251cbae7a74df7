"""Sum the partial scores, export them, and join them to the held-out target phenotypes."""

from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Self

from prsflow.config.output_paths import OutputPaths
from prsflow.config.study import get_score_column
from prsflow.domain.settings import PhenotypeSettings, SampleFilter
from prsflow.methods.settings import order_scores
from prsflow.steps.base import GenotypeFiles, Job, StepParameters, StudyContext, save_pickle

if TYPE_CHECKING:
    import pandas as pd

    from prsflow.cohort.membership import Cohort, ScoreValues
    from prsflow.core.diagnostics import Diagnostic
    from prsflow.evaluation.joining import Normalizers


class Parameters(StepParameters):
    genotypes: GenotypeFiles
    reference: GenotypeFiles
    chains: list[str]
    phenotypes: PhenotypeSettings
    pairs: list[tuple[str, str]]
    score_order: dict[str, list[str]]
    """Each trait's scores, with the headline score first."""
    fitted_scores: list[str]
    gwas_traits: list[str]
    normalized_path: str
    quantile_reference: str
    min_cell_count: int

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        study = context.study
        return cls(
            genotypes=context.genotypes,
            reference=context.reference,
            chains=study.chains if study.reference else [],
            gwas_traits=context.requirements.gwas_traits,
            phenotypes=study.phenotype_settings,
            pairs=study.pairs,
            score_order={trait: order_scores(study.get_scores(trait)) for trait in study.traits},
            fitted_scores=[name for name, score in study.scores.items() if score.is_fitted_in_cohort],
            normalized_path=str(OutputPaths(study).normalized_scores),
            quantile_reference=study.quantile_reference,
            min_cell_count=study.min_cell_count,
        )

    @property
    def paths(self) -> list[str]:
        return [*super().paths, *self.chains]


def build_scores_table(
    sample_ids: pd.Series, scores: ScoreValues, sample_filter: SampleFilter
) -> pd.DataFrame:
    import pandas as pd

    from prsflow.io.phenotypes.ids import compute_filter_mask

    columns = {get_score_column(*pair): values for pair, values in scores.items()}
    return pd.DataFrame({"IID": sample_ids, **columns})[compute_filter_mask(sample_filter, sample_ids)]


def _fit_on_reference(
    parameters: Parameters, job: Job, cohort: Cohort, scores: ScoreValues
) -> tuple[Normalizers, list[Diagnostic]]:
    """Return the normalizers of the scores that the reference can reproduce, and a note on every score."""
    if not cohort.reference:
        return {}, []
    from prsflow.cohort.reference import ReferencePanel, fit_reference_normalizers
    from prsflow.core.diagnostics import create_info
    from prsflow.domain.traits import TARGET

    fits_by_key = job.load_merged("weights")
    fits = {pair: fits_by_key.get(pair) or fits_by_key.get((None, pair[1]), ()) for pair in scores}
    is_cross_validated = cohort.assignment.folds is not None
    pairs = [
        pair
        for pair in scores
        if len(fits[pair]) == 1 and not (is_cross_validated and pair[1] in parameters.fitted_scores)
    ]
    genotypes = parameters.genotypes.open()
    results = fit_reference_normalizers(
        genotypes,
        ReferencePanel.from_genotypes(
            parameters.reference.open(), genotypes, cohort.included_mask, job.threads, parameters.chains
        ),
        cohort.reference,
        [fits[pair][0] for pair in pairs],
        [scores[pair] for pair in pairs],
        cohort.assignment.sets == TARGET,
        job.threads,
    )
    normalizers = {pair: normalizer for pair, normalizer in zip(pairs, results, strict=True) if normalizer}
    notes = []
    for trait, name in scores:
        if (trait, name) in normalizers:
            code, template = "normalized_by_reference", "The score is normalised against the reference."
        else:
            cause = (
                "lacks too many of its variants"
                if (trait, name) in pairs
                else "cannot be given one set of weights"
            )
            code, template = (
                "normalized_by_target",
                f"The score is normalised against the target set: the reference {cause}.",
            )
        notes.append(create_info(code, template, trait=trait, score=name))
    return normalizers, notes


def run(parameters: Parameters, job: Job) -> None:
    from prsflow.domain.results import concat_tables
    from prsflow.evaluation.joining import (
        build_target,
        measure_genetic_distance,
        normalize_by_ancestry,
        standardize_across_folds,
        sum_score_shards,
    )
    from prsflow.io.phenotypes.reading import read_phenotypes
    from prsflow.io.tables.writing import write_table

    settings, cohort = parameters.phenotypes, job.load("cohort")
    phenotypes = read_phenotypes(settings, parameters.genotypes.read_samples())
    sample_ids = phenotypes.samples["IID"]
    scores = sum_score_shards(
        parameters.pairs, phenotypes, chain(job.load_all("shards"), job.load_all("model_scores"))
    )
    scores = standardize_across_folds(cohort, phenotypes, scores, parameters.fitted_scores)
    reference_normalizers, notes = _fit_on_reference(parameters, job, cohort, scores)
    normalized_scores, normalizers = normalize_by_ancestry(cohort, scores, reference_normalizers)
    write_table(
        build_scores_table(sample_ids, scores, settings.sample_filter), job.output.scores, threads=job.threads
    )
    Path(parameters.normalized_path).unlink(missing_ok=True)
    if normalized_scores:
        table = build_scores_table(sample_ids, normalized_scores, settings.sample_filter)
        write_table(table, parameters.normalized_path, threads=job.threads)
    for (trait, score_names), path in zip(parameters.score_order.items(), job.output.targets, strict=True):
        distance, note = measure_genetic_distance(
            cohort, score_names, trait in parameters.gwas_traits, job.load_merged("gwas_positions")
        )
        notes += [replace(note, trait=trait)] if note else []
        target = build_target(
            trait,
            settings,
            phenotypes,
            cohort,
            score_names=score_names,
            fitted_scores=parameters.fitted_scores,
            scores=scores,
            normalized_scores=normalized_scores,
            quantile_reference=parameters.quantile_reference,
            min_cell_count=parameters.min_cell_count,
            distance=distance,
        )
        frozen_predictions = {
            name: (values[target.trait.sample_indices], horizon)
            for (predicted_trait, name), (values, horizon) in job.load_merged("predictions").items()
            if predicted_trait == trait
        }
        save_pickle(path, replace(target, frozen_predictions=frozen_predictions))
    job.save(results=concat_tables([cohort.summarize(phenotypes, scores), *notes]), normalizers=normalizers)
