"""Compute, for one shard of the chromosomes, each external GWAS's LD from samples of its own ancestry."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

from prsflow.core.diagnostics import Diagnostic, SampleCount, create_info, create_warning
from prsflow.domain.settings import Parameters as BaseParameters
from prsflow.domain.settings import SampleFilter
from prsflow.steps.base import GenotypeFiles, Job, StepParameters, StudyContext

if TYPE_CHECKING:
    from prsflow.core.arrays import Floats, Integers, Mask
    from prsflow.domain.genotypes.dataset import Genotypes

_MIN_LD_SAMPLES = 200
_MIN_FST_ADVANTAGE = 0.01
_WARNING_FST = 0.03


class GwasParameters(BaseParameters):
    score: str
    file_name: str
    ld_reference: GenotypeFiles
    with_correlations: bool


class Parameters(StepParameters):
    genotypes: GenotypeFiles
    reference: GenotypeFiles
    has_study_panel: bool
    """Whether the study's `ld_reference` serves every GWAS that has none of its own."""
    gwas: dict[str, GwasParameters]
    sample_filter: SampleFilter
    chains: list[str]
    shard_count: int
    seed: int

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        study = context.study
        return cls(
            genotypes=context.genotypes,
            reference=context.reference,
            has_study_panel=bool(study.ld_reference),
            gwas={
                key: GwasParameters(
                    score=gwas.score,
                    file_name=Path(gwas.sumstats.path).name,
                    ld_reference=context.gwas_panels[key],
                    with_correlations=study.scores[gwas.score].requirements.correlations,
                )
                for key, gwas in study.external_gwas.items()
            },
            sample_filter=study.sample_filter,
            chains=study.chains,
            shard_count=context.ld_shard_count,
            seed=study.seed,
        )

    @property
    def paths(self) -> list[str]:
        panel_paths = [path for gwas in self.gwas.values() for path in gwas.ld_reference.paths]
        return [*super().paths, *panel_paths, *self.chains]

    @property
    def cache_paths(self) -> list[str]:
        panels = [gwas.ld_reference for gwas in self.gwas.values()]
        return [*super().cache_paths, *(path for panel in panels for path in panel.cache_paths.values())]


def run(parameters: Parameters, job: Job) -> None:
    """A GWAS that the study's own LD already fits gets an empty file, and no entry in `file_indices`.

    `positions` has the ancestry of each GWAS with allele frequencies, in the cohort's `ancestry_pcs`.
    """
    import numpy as np

    from prsflow.domain.results import ResultTables
    from prsflow.io.phenotypes.ids import compute_filter_mask
    from prsflow.ld.ancestry_matching import MIN_MARKERS, locate_in_pcs, select_markers
    from prsflow.ld.matrix import write_ld
    from prsflow.ld.reference_panel import align_reference_panel

    genotypes, cohort, tables = parameters.genotypes.open(), job.load("cohort"), job.load_merged("statistics")
    passing_indices, included_indices = job.load("variant_indices"), np.flatnonzero(cohort.included_mask)
    matching_mask = compute_filter_mask(parameters.sample_filter, genotypes.samples["IID"])
    file_indices, positions, diagnostics = {}, {}, []
    for file_index, (key, gwas) in enumerate(parameters.gwas.items()):
        table = tables[key][np.isin(tables[key]["variant_index"], passing_indices)]
        variant_indices, frequency = table["variant_index"].to_numpy(), table["frequency"].to_numpy()
        offsets = select_markers(variant_indices, frequency)
        # Harmonisation fills in the cohort's frequency where the file has none.
        cohort_frequency = genotypes.compute_moments(
            variant_indices[offsets], matching_mask, job.threads
        ).frequency
        offsets = offsets[np.abs(frequency[offsets] - cohort_frequency) > 1e-6]
        markers = (variant_indices[offsets], frequency[offsets]) if len(offsets) >= MIN_MARKERS else None
        if markers and cohort.ancestry_pcs is not None and job.shard_index == 0:
            positions[key] = locate_in_pcs(
                genotypes, included_indices, cohort.ancestry_pcs, *markers, job.threads
            )

        source: tuple[Genotypes, Integers, Integers] | None = None
        if gwas.ld_reference:
            panel, variant_indices = align_reference_panel(
                gwas.ld_reference.open(),
                genotypes,
                variant_indices,
                cohort.included_mask,
                job.threads,
                parameters.chains,
            )
            source = panel, variant_indices, np.arange(panel.sample_count)
            diagnostics.append(
                _report_source(
                    gwas, f"its `ld_reference`, {Path(gwas.ld_reference.files[0]).name}", panel.sample_count
                )
            )
        elif markers and not parameters.has_study_panel:
            source, diagnostic = _select_source(
                parameters, gwas, genotypes, cohort.included_mask, variant_indices, markers, job.threads
            )
            diagnostics.append(diagnostic)
        elif not parameters.has_study_panel:
            template = (
                "{file_name}: no allele frequencies show its ancestry, so LD is from the entire cohort."
            )
            diagnostics.append(
                create_info("gwas_ancestry_unknown", template, score=gwas.score, file_name=gwas.file_name)
            )

        path = Path(job.output.ld[file_index])
        path.write_bytes(b"")
        if source:
            write_ld(
                path,
                *source,
                pcs=cohort.pcs if source[0] is genotypes else None,
                with_correlations=gwas.with_correlations,
                shard_index=job.shard_index,
                shard_count=parameters.shard_count,
                seed=parameters.seed,
                threads=job.threads,
            )
            file_indices[key] = file_index
    job.save(file_indices=file_indices, positions=positions, results=ResultTables(*diagnostics))


def _select_source(
    parameters: Parameters,
    gwas: GwasParameters,
    genotypes: Genotypes,
    included_mask: Mask,
    variant_indices: Integers,
    markers: tuple[Integers, Floats],
    threads: int,
) -> tuple[tuple[Genotypes, Integers, Integers] | None, Diagnostic]:
    """Return the genotypes, variants and samples of a GWAS's LD, or None if the entire cohort is best.

    The cohort has every variant, so the reference is used only if it is clearly nearer.
    """
    import numpy as np

    from prsflow.ld.ancestry_matching import MIN_MARKERS, match_ancestry
    from prsflow.ld.reference_panel import align_reference_panel

    match = match_ancestry(genotypes, np.flatnonzero(included_mask), *markers, threads)
    sample_count = len(match.sample_indices)
    is_subset = sample_count < included_mask.sum()
    is_too_small = is_subset and sample_count < _MIN_LD_SAMPLES
    if parameters.reference and (is_too_small or match.fst > _MIN_FST_ADVANTAGE):
        panel, common_indices = align_reference_panel(
            parameters.reference.open(),
            genotypes,
            variant_indices,
            included_mask,
            threads,
            parameters.chains,
            "reference",
        )
        is_common = np.isin(markers[0], common_indices)
        if is_common.sum() >= MIN_MARKERS:
            panel_match = match_ancestry(
                panel, np.arange(panel.sample_count), markers[0][is_common], markers[1][is_common], threads
            )
            panel_count = len(panel_match.sample_indices)
            max_fst = match.fst + (_MIN_FST_ADVANTAGE if is_too_small else -_MIN_FST_ADVANTAGE)
            if panel_count >= _MIN_LD_SAMPLES and panel_match.fst < max_fst:
                diagnostic = _report_source(
                    gwas, "the nearest ancestry in `reference`", panel_count, panel_match.fst
                )
                return (panel, common_indices, panel_match.sample_indices), diagnostic
    if is_too_small:
        return None, create_warning(
            "gwas_ancestry_too_few",
            "{file_name}: only {sample_count:,} samples match its ancestry, so LD is from the entire "
            "cohort, which lowers accuracy. Give this GWAS an `ld_reference`.",
            score=gwas.score,
            file_name=gwas.file_name,
            sample_count=SampleCount(sample_count),
        )
    if not is_subset:
        return None, _report_source(gwas, "the entire cohort", sample_count, match.fst)
    diagnostic = _report_source(gwas, "the nearest ancestry in the cohort", sample_count, match.fst)
    return (genotypes, variant_indices, match.sample_indices), diagnostic


def _report_source(
    gwas: GwasParameters, source: str, sample_count: int, fst: float | None = None
) -> Diagnostic:
    is_distant = fst is not None and fst > _WARNING_FST
    template = "{file_name}: LD is from {source} ({sample_count:,} samples"
    template += ")." if fst is None else "; Fst with the GWAS {fst:.3f})."
    template += (
        " That is another ancestry, which lowers accuracy. Give this GWAS an `ld_reference`." * is_distant
    )
    return (create_warning if is_distant else create_info)(
        "gwas_ld_source",
        template,
        score=gwas.score,
        file_name=gwas.file_name,
        source=source,
        sample_count=SampleCount(sample_count),
        fst=fst,
    )
