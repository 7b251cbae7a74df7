"""Quality control, kinship and principal components."""

from typing import Self

from prsflow.domain.settings import QualityControlSettings, SampleFilter
from prsflow.steps.base import GenotypeFiles, Job, StepParameters, StudyContext


class Parameters(StepParameters):
    genotypes: GenotypeFiles
    reference: GenotypeFiles
    chains: list[str]
    reference_labels: str | None
    sample_filter: SampleFilter
    qc: QualityControlSettings
    pc_count: int | None
    """None selects the default, which depends on the variants."""
    requires_variants: bool
    min_cell_count: int
    max_kinship: float | None
    seed: int

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        study = context.study
        return cls(
            genotypes=context.genotypes,
            reference=context.reference,
            chains=study.chains if study.reference else [],
            reference_labels=study.reference.labels if study.reference else None,
            sample_filter=study.sample_filter,
            qc=study.qc,
            pc_count=study.pcs if study.pc_count else 0,
            requires_variants=bool(context.requirements.gwas_traits or context.requirements.sumstats_scores),
            min_cell_count=study.min_cell_count,
            max_kinship=study.split.max_kinship if study.traits else None,
            seed=study.seed,
        )

    @property
    def paths(self) -> list[str]:
        return [*super().paths, *self.chains, *filter(None, [self.qc.variants, self.reference_labels])]


def run(parameters: Parameters, job: Job) -> None:
    from prsflow.cohort.reference import ReferencePanel
    from prsflow.cohort.structure import infer_structure
    from prsflow.io.phenotypes.ids import compute_filter_mask
    from prsflow.io.phenotypes.labels import read_population_labels
    from prsflow.qc import GenotypeCounts

    genotypes = parameters.genotypes.open()
    included_mask = compute_filter_mask(parameters.sample_filter, genotypes.samples["IID"])
    reference = None
    if parameters.reference_labels:
        panel = ReferencePanel.from_genotypes(
            parameters.reference.open(), genotypes, included_mask, job.threads, parameters.chains
        )
        reference = panel, read_population_labels(parameters.reference_labels, panel.genotypes.samples["IID"])
    structure = infer_structure(
        genotypes,
        GenotypeCounts.concat(list(job.load_all("counts"))),
        included_mask,
        qc=parameters.qc,
        pc_count=parameters.pc_count,
        max_kinship=parameters.max_kinship,
        requires_variants=parameters.requires_variants,
        reference=reference,
        min_cell_count=parameters.min_cell_count,
        seed=parameters.seed,
        threads=job.threads,
    )
    job.save(structure=structure, variant_indices=structure.variant_indices, results=structure.tables)
