"""Compute LD for one shard of the chromosomes, from the cohort or from a reference panel."""

from pathlib import Path
from typing import Self

from prsflow.steps.base import GenotypeFiles, Job, StepParameters, StudyContext

_MIN_TRAINING_SAMPLES = 1_000


class Parameters(StepParameters):
    genotypes: GenotypeFiles
    ld_reference: GenotypeFiles
    chains: list[str]
    shard_count: int
    all_variants: bool
    """If False, only the variants of the external statistics are included."""
    with_correlations: bool
    seed: int

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        return cls(
            genotypes=context.genotypes,
            ld_reference=context.ld_reference,
            chains=context.study.chains if context.ld_reference else [],
            shard_count=context.ld_shard_count,
            all_variants=bool(context.requirements.gwas_traits),
            with_correlations=context.requirements.needs_correlations,
            seed=context.study.seed,
        )

    @property
    def paths(self) -> list[str]:
        return [*super().paths, *self.chains]


def run(parameters: Parameters, job: Job) -> None:
    import numpy as np

    from prsflow.ld.matrix import write_ld

    genotypes, cohort, variant_indices = (
        parameters.genotypes.open(),
        job.load("cohort"),
        job.load("variant_indices"),
    )
    if not parameters.all_variants:
        tested = [table["variant_index"] for table in job.load_merged("statistics").values()]
        variant_indices = variant_indices[
            np.isin(variant_indices, np.concatenate([variant_indices[:0], *tested]))
        ]
    if parameters.ld_reference:
        from prsflow.ld.reference_panel import align_reference_panel

        genotypes, variant_indices = align_reference_panel(
            parameters.ld_reference.open(),
            genotypes,
            variant_indices,
            cohort.included_mask,
            job.threads,
            parameters.chains,
        )
        sample_indices, pcs = np.arange(len(genotypes.samples)), None
    else:
        # The target's genotypes are used if the others are few: only its outcomes are held out.
        is_sufficient = cohort.training_mask.sum() >= min(
            _MIN_TRAINING_SAMPLES, cohort.included_mask.sum() / 2
        )
        sample_indices = np.flatnonzero(cohort.training_mask if is_sufficient else cohort.included_mask)
        pcs = cohort.pcs
    write_ld(
        Path(job.output.ld),
        genotypes,
        variant_indices,
        sample_indices,
        pcs=pcs,
        with_correlations=parameters.with_correlations,
        shard_index=job.shard_index,
        shard_count=parameters.shard_count,
        seed=parameters.seed,
        threads=job.threads,
    )
