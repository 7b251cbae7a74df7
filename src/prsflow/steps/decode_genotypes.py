"""Transcode a VCF, BCF or BGEN file once, keeping only the variants that the study reads."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from prsflow.domain.settings import GenotypeOptions, SampleFilter
from prsflow.io.scoring_files.catalog import ScoringFileInput
from prsflow.io.sumstats.metadata import SummaryStatisticsInput
from prsflow.steps.base import Job, StepParameters, StudyContext

if TYPE_CHECKING:
    import pandas as pd

    from prsflow.core.arrays import Mask
    from prsflow.domain.genome import Genome
    from prsflow.io.genotypes.filters import VariantFilter


class Parameters(StepParameters):
    path: str
    sidecar_paths: list[str]
    cohort_paths: list[str]
    """All files of the same `genotypes` setting, any of which may declare the samples' sexes."""
    options: GenotypeOptions
    sample_filter: SampleFilter
    """Without `keep`. The genotypes of the samples in `remove` are not stored."""
    all_variants: bool
    """If False, only the variants of the files below are kept, with those for PCs and kinship."""
    sumstats: list[SummaryStatisticsInput]
    scoring_files: list[ScoringFileInput]
    genome_build: str | None
    chains: list[str]
    is_scored: bool
    """False for an LD reference panel, to which no scored site is added."""

    @classmethod
    def from_study_by_wildcard(cls, context: StudyContext) -> dict[str, Self]:
        study, all_variants = context.study, bool(context.requirements.gwas_traits)
        # Scores that cannot change the cache are omitted, so that editing them does not transcode again.
        sumstats = [] if all_variants else [gwas.sumstats for gwas in study.external_gwas.values()]
        weights_scores = [score for score in study.scores.values() if score.weights]
        if all_variants and not study.fasta:
            weights_scores = []
        id_column = study.id_column if study.remove else None
        parameters = {}
        for files in (
            *context.gwas_panels.values(),
            context.reference,
            context.ld_reference,
            context.genotypes,
        ):
            for path, cache_path in files.cache_paths.items():
                # A filtered ancestry reference would have too few variants in common with the cohort.
                is_complete = all_variants or path in context.reference.files
                # A panel that may be in another build cannot be filtered by position.
                is_complete |= bool(study.chains) and files is not context.genotypes
                parameters[Path(cache_path).stem] = cls(
                    path=path,
                    sidecar_paths=files.sidecar_paths[path],
                    cohort_paths=files.files,
                    options=files.options,
                    sample_filter=SampleFilter(keep=None, remove=study.remove, id_column=id_column),
                    all_variants=is_complete,
                    sumstats=[] if is_complete else sumstats,
                    scoring_files=[]
                    if files is context.reference
                    else [score.scoring_file_input for score in weights_scores],
                    genome_build=study.genome_build if sumstats or weights_scores else None,
                    chains=study.chains if sumstats or weights_scores else [],
                    is_scored=files is context.genotypes,
                )
        return parameters

    @property
    def paths(self) -> list[str]:
        inputs = (self.options, self.sample_filter, *self.sumstats, *self.scoring_files)
        return [
            self.path,
            *self.chains,
            *self.sidecar_paths,
            *(path for item in inputs for path in item.paths),
        ]


def run(parameters: Parameters, job: Job) -> None:
    from prsflow.harmonization.inputs import read_scoring_sites
    from prsflow.io.genotypes.opening import transcode_file
    from prsflow.io.phenotypes.ids import match_id_list

    remove, id_column = parameters.sample_filter.remove, parameters.sample_filter.id_column
    has_sites = parameters.is_scored and parameters.scoring_files
    transcode_file(
        Path(parameters.path),
        Path(job.output.cache),
        job.threads,
        None if parameters.all_variants else _create_filter(parameters),
        parameters.options,
        read_sites=partial(
            read_scoring_sites, parameters.scoring_files, parameters.genome_build, parameters.chains
        )
        if has_sites
        else None,
        cohort_paths=[Path(path) for path in parameters.cohort_paths],
        match_removed=partial(match_id_list, remove, id_column=id_column) if remove else None,
    )


def _create_filter(parameters: Parameters) -> VariantFilter:
    from prsflow.harmonization.inputs import create_variant_filter
    from prsflow.qc import select_structure_variants

    select_score_variants = create_variant_filter(
        sumstats=parameters.sumstats,
        scoring_files=parameters.scoring_files,
        genome_build=parameters.genome_build,
        chains=parameters.chains,
        fasta=parameters.options.fasta,
    )

    def select_variants(variants: pd.DataFrame, genome: Genome) -> Mask:
        keep_mask = select_score_variants(variants, genome)
        keep_mask[select_structure_variants(variants, genome)] = True
        return keep_mask

    return replace(select_score_variants, select=select_variants, read_loci=lambda: None)
