"""Store every trait's scores, with all that applying them to new samples requires."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from prsflow.methods.settings import order_scores
from prsflow.steps.base import GenotypeFiles, Job, StepParameters, StudyContext

if TYPE_CHECKING:
    from prsflow.domain.results import ResultTables
    from prsflow.evaluation.target import Target
    from prsflow.prediction.assembly import StudySamples
    from prsflow.prediction.model import StoredScore

_METRIC_COLUMNS = ["group", "metric", "model", "estimate", "ci_low", "ci_high", "n"]


class Parameters(StepParameters):
    genotypes: GenotypeFiles
    pairs: list[tuple[str, str]]
    """The trait and score of everything that has weights, with each trait's headline score first."""
    min_coverages: dict[str, float]
    genome_build: str | None
    min_cell_count: int

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        study = context.study
        scores = {name: score for name, score in study.scores.items() if score.method or score.weights}
        return cls(
            genotypes=context.genotypes,
            pairs=[
                (trait, name)
                for trait in study.traits or [""]
                for name in order_scores(study.get_scores(trait))
                if name in scores
            ],
            min_coverages={name: score.min_coverage for name, score in scores.items()},
            genome_build=study.genome_build,
            min_cell_count=study.min_cell_count,
        )


def run(parameters: Parameters, job: Job) -> None:
    from prsflow.prediction.assembly import assemble_model
    from prsflow.prediction.model import write_model

    genotypes, fits_by_key = parameters.genotypes.open(), job.load_merged("weights")
    model = assemble_model(
        genotypes,
        {pair: fits_by_key.get(pair) or fits_by_key[None, pair[1]] for pair in parameters.pairs},
        job.load("normalizers"),
        _describe_samples(job),
        min_cell_count=parameters.min_cell_count,
        threads=job.threads,
    )
    targets, results = {target.trait.name: target for target in job.load_all("targets")}, job.load_results()
    scores = []
    for score in model.scores:
        score = replace(score, min_coverage=parameters.min_coverages[score.name])
        if score.trait in targets:
            score = _add_evaluation(score, targets[score.trait], results, parameters)
        scores.append(score)
    model = replace(
        model,
        scores=scores,
        genome_build=parameters.genome_build,
        autosome_count=parameters.genotypes.options.autosome_count,
    )
    write_model(job.output.model, model)


def _describe_samples(job: Job) -> StudySamples:
    import numpy as np

    from prsflow.domain.traits import TARGET
    from prsflow.prediction.assembly import StudySamples

    cohort, pca_model = job.load("cohort"), job.load("structure").pca_model
    pcs, folds = cohort.normalization_pcs, cohort.assignment.folds
    return StudySamples(
        cohort.included_mask,
        cohort.assignment.sets == TARGET,
        np.zeros((len(cohort.included_mask), 0)) if pcs is None else pcs,
        pca_model,
        corrects_shrinkage=cohort.reference is not None,
        classifier=cohort.reference and cohort.reference.classifier,
        fold_indices=None if folds is None else folds - 1,
    )


def _add_evaluation(
    score: StoredScore, target: Target, results: ResultTables, parameters: Parameters
) -> StoredScore:
    """Add the outcome model and the measured accuracy, unless they would describe too few samples."""
    import numpy as np

    from prsflow.evaluation.risk.outcome_model import OutcomeModel

    normalization, sample_count, case_count = (
        score.normalization,
        len(target.trait),
        target.trait.outcome.case_count,
    )
    counts = [sample_count] if case_count is None else [case_count, sample_count - case_count]
    if not normalization or any(0 < count < parameters.min_cell_count for count in counts):
        return score
    is_cross_validated = target.folds is not None and score.name not in target.fixed_scores
    z = target.normalised.get(score.name)
    if z is None:
        raw = target.scores[score.name]
        z = raw if is_cross_validated else normalization.compute_z(raw, np.zeros((len(raw), 0)))
    metrics = results["metrics"]
    is_selected = (
        (metrics["trait"] == score.trait) & (metrics["score"] == score.name) & (metrics["group"] == "all")
    )
    rows: Any = metrics.loc[is_selected, _METRIC_COLUMNS].to_dict("records")
    limits = [
        diagnostic.render(parameters.min_cell_count)
        for diagnostic in results.diagnostics
        if diagnostic.level == "warning" and (diagnostic.trait, diagnostic.score) == (score.trait, score.name)
    ]
    if is_cross_validated:
        limits.append(
            "The accuracy was measured by cross-validation; these weights were fitted on all samples."
        )
    outcome = OutcomeModel.fit(target, z)
    return replace(score, outcome=outcome, metrics=rows, limits=limits)
