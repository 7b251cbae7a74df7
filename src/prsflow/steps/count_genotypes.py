"""Count the genotypes of one shard of the variants, for quality control."""

from typing import Self

from prsflow.domain.settings import SampleFilter
from prsflow.steps.base import GenotypeFiles, Job, StepParameters, StudyContext


class Parameters(StepParameters):
    genotypes: GenotypeFiles
    sample_filter: SampleFilter
    shard_count: int
    all_variants: bool
    """If False, only the variants of the external statistics, and those for PCs and kinship, are counted."""

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        return cls(
            genotypes=context.genotypes,
            sample_filter=context.study.sample_filter,
            shard_count=context.shard_count,
            all_variants=bool(context.requirements.gwas_traits),
        )


def run(parameters: Parameters, job: Job) -> None:
    import numpy as np

    from prsflow.io.phenotypes.ids import compute_filter_mask
    from prsflow.qc import count_genotypes, select_structure_variants

    genotypes = parameters.genotypes.open()
    variant_mask = np.full(len(genotypes.variants), parameters.all_variants)
    if not parameters.all_variants:
        variant_mask[select_structure_variants(genotypes.variants, genotypes.genome)] = True
        for statistics in job.load_merged("statistics").values():
            variant_mask[statistics["variant_index"]] = True
    variant_indices = genotypes.select_shard(
        np.flatnonzero(variant_mask), job.shard_index, parameters.shard_count
    )
    sample_mask = compute_filter_mask(parameters.sample_filter, genotypes.samples["IID"])
    job.save(counts=count_genotypes(genotypes, variant_indices, sample_mask, job.threads))
