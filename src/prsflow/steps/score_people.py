"""Compute every sample's partial scores over one shard of the variants."""

from typing import Self

from prsflow.domain.settings import SampleFilter
from prsflow.steps.base import GenotypeFiles, Job, StepParameters, StudyContext


class Parameters(StepParameters):
    genotypes: GenotypeFiles
    sample_filter: SampleFilter
    shard_count: int

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        return cls(
            genotypes=context.genotypes,
            sample_filter=context.study.sample_filter,
            shard_count=context.scoring_shard_count,
        )


def run(parameters: Parameters, job: Job) -> None:
    """Under cross-validation, a sample's score comes from the fit that held out its fold."""
    import numpy as np

    from prsflow.io.phenotypes.ids import compute_filter_mask
    from prsflow.scoring.scores import compute_covered_scores

    genotypes = parameters.genotypes.open()
    shard = genotypes.select_shard(
        np.arange(len(genotypes.variants)), job.shard_index, parameters.shard_count
    )
    start, stop = (shard[0], shard[-1] + 1) if len(shard) else (0, 0)
    # Each file is cut to the shard as it is read, so that the job never holds all scores in full.
    fits_by_key = {
        key: [weights.select_range(start, stop) for weights in fits]
        for fitted_weights in job.load_all("weights")
        for key, fits in fitted_weights.items()
    }
    scores = compute_covered_scores(
        genotypes, [weights for fits in fits_by_key.values() for weights in fits], job.threads
    )
    scores[~compute_filter_mask(parameters.sample_filter, genotypes.samples["IID"])] = np.nan
    folds = job.load("cohort").assignment.folds
    # A sample in no fold has fold 0, and takes the first fold's fit.
    fit_indices = 0 if folds is None else np.maximum(folds, 1) - 1
    offset, partial_scores = 0, {}
    for key, fits in fits_by_key.items():
        partial_scores[key] = scores[np.arange(len(scores)), offset + fit_indices % len(fits)]
        offset += len(fits)
    job.save(scores=partial_scores)
