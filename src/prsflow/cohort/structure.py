"""Infer a cohort's structure: quality control, then kinship, then principal components (PCs)."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from prsflow.ancestry.pca import PCAModel, PrincipalComponents, compute_principal_components, prune_variants
from prsflow.cohort.reference import ReferencePanel, ReferenceProjection, project_onto_reference
from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.diagnostics import Diagnostic, Message, SampleCount, create_info, create_warning
from prsflow.core.limits import MIN_CELL_COUNT
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.results import ResultTables, concat_tables
from prsflow.domain.settings import QualityControlSettings
from prsflow.qc import GenotypeCounts, require_variants, run_quality_control
from prsflow.relatedness.families import select_unrelated_samples
from prsflow.relatedness.kinship import Kinship, find_relatives, is_far_from_equilibrium

DEFAULT_PC_COUNT = 10
# k PCs of m independent variants absorb a small multiple of k / m of a score's variance.
MIN_ANCESTRY_VARIANTS = 800
MAX_CHROMOSOME_FRACTION = 0.9


@dataclass(frozen=True)
class CohortStructure:
    """`variant_indices` are the variants on which weights may be fitted, and `pairs` is as in `Kinship`.

    `exclusion_reasons` gives why an included sample failed quality control, or ''. `pcs` is NaN for
    those samples and for samples that were not included. Without PCs, `pcs` and `pca_model` are None.
    `kinship_cutoff` is the cutoff of `pairs`, which may exceed the requested one. `is_human` is False for
    another genome, and for inbred lines whose chromosome numbers could be human. With a `reference`,
    `pca_model` is fitted on the panel, and `pcs` holds only the leading PCs that are covariates. Without
    one, `uncorrected_pcs` are the PCs before the correction for shrinkage.
    """

    variant_indices: Integers
    exclusion_reasons: np.ndarray
    pairs: pd.DataFrame | None
    unrelated_mask: Mask
    pcs: Floats | None
    pca_model: PCAModel | None
    tables: ResultTables
    kinship_cutoff: float | None
    is_human: bool
    reference: ReferenceProjection | None = None
    uncorrected_pcs: Floats | None = None


def infer_structure(
    genotypes: Genotypes,
    counts: GenotypeCounts,
    included_mask: Mask,
    *,
    qc: QualityControlSettings,
    pc_count: int | None,
    max_kinship: float | None,
    requires_variants: bool = False,
    reference: tuple[ReferencePanel, np.ndarray] | None = None,
    min_cell_count: int = MIN_CELL_COUNT,
    seed: int,
    threads: int,
) -> CohortStructure:
    """Run quality control, kinship and PCA on the samples of `included_mask`.

    `counts` must cover `select_structure_variants`. `qc.variants` restricts only the resulting
    `variant_indices`, not kinship or PCA. With `requires_variants`, it is an error if there are none.
    A `pc_count` of None gives DEFAULT_PC_COUNT PCs if the variants can describe ancestry, and otherwise none.
    `reference` is a panel with its population labels, on which the PCs are then fitted.
    """
    result = run_quality_control(genotypes, counts, included_mask, qc, threads)
    if requires_variants:
        require_variants(result, counts, included_mask)
    sample_indices, counts = np.flatnonzero(result.sample_mask), result.structure_counts
    kinship = Kinship(None, ResultTables())
    if max_kinship is not None:
        kinship = find_relatives(
            genotypes,
            counts,
            sample_indices,
            cutoff=max_kinship,
            min_cell_count=min_cell_count,
            seed=seed,
            threads=threads,
        )
    unrelated_mask = select_unrelated_samples(result.sample_mask, kinship.pairs, genotypes.samples["IID"])
    projection, reference_tables = None, None
    if reference:
        component_count = max(pc_count or 0, DEFAULT_PC_COUNT)
        projected, projection, reference_tables = project_onto_reference(
            genotypes,
            result.sample_mask,
            *reference,
            component_count=component_count,
            seed=seed,
            threads=threads,
        )
        components, diagnostics = _select_covariate_pcs(genotypes, projected, pc_count)
        pca_model: PCAModel | None = projected.model
    else:
        components, diagnostics = _run_pca(
            genotypes, counts, sample_indices, unrelated_mask, kinship.pairs, pc_count, seed, threads
        )
        pca_model = components.model if components else None
    pc_tables = _summarize_pcs(components, sample_indices, min_cell_count) if components else None
    genome_tables = ResultTables(
        *genotypes.diagnostics, genome=pd.DataFrame({"is_human": [genotypes.genome.is_human]})
    )
    x_coding = _describe_x_coding(genotypes, result.variant_indices)
    return CohortStructure(
        result.variant_indices,
        result.exclusion_reasons,
        kinship.pairs,
        unrelated_mask,
        components.values if components else None,
        pca_model,
        concat_tables(
            [
                genome_tables,
                result.tables,
                x_coding,
                kinship.tables,
                reference_tables,
                *diagnostics,
                pc_tables,
            ]
        ),
        kinship.cutoff,
        genotypes.genome.is_human and not is_far_from_equilibrium(counts),
        projection,
        components.uncorrected_values if components and not reference else None,
    )


def _describe_x_coding(genotypes: Genotypes, variant_indices: Integers) -> Diagnostic | None:
    if not genotypes.genome.is_x(genotypes.variants["chromosome"].take(variant_indices)).any():
        return None
    return create_info(
        "x_chromosome_coding",
        "On chromosome X, males are coded as 0 or 2 copies, and Hardy-Weinberg is tested in females only.",
    )


def _run_pca(
    genotypes: Genotypes,
    counts: GenotypeCounts,
    sample_indices: Integers,
    unrelated_mask: Mask,
    pairs: pd.DataFrame | None,
    pc_count: int | None,
    seed: int,
    threads: int,
) -> tuple[PrincipalComponents | None, list[Diagnostic]]:
    if pc_count == 0:
        return None, []
    unrelated_indices: Integers = np.flatnonzero(unrelated_mask)
    diagnostics = []
    if len(unrelated_indices) < len(sample_indices) / 10:
        diagnostics.append(
            create_info(
                "pca_includes_relatives",
                "Under 10% of samples are unrelated, so the PCA includes relatives and reflects families.",
            )
        )
        unrelated_indices = sample_indices
    variant_indices = prune_variants(genotypes, counts, unrelated_indices, seed=seed, threads=threads)
    chromosomes = genotypes.variants["chromosome"].take(variant_indices)
    if pc_count is None:
        if warning := _check_ancestry_variants(chromosomes):
            return None, [warning]
        pc_count = DEFAULT_PC_COUNT
    skipped = create_warning(
        "pca_skipped", "No PCs were computed: no polymorphic autosomal variant passes quality control."
    )
    if not len(variant_indices):
        return None, [skipped]
    components = compute_principal_components(
        genotypes,
        variant_indices,
        sample_indices,
        component_count=pc_count,
        unrelated_indices=unrelated_indices,
        pairs=pairs,
        seed=seed,
        threads=threads,
    )
    if not components.values.shape[1]:
        return None, [skipped]
    return components, diagnostics + _describe_pca(components, pc_count, chromosomes)


def _select_covariate_pcs(
    genotypes: Genotypes, components: PrincipalComponents, pc_count: int | None
) -> tuple[PrincipalComponents | None, list[Diagnostic]]:
    chromosomes = genotypes.variants["chromosome"].take(components.model.variant_indices)
    if pc_count is None and (warning := _check_ancestry_variants(chromosomes)):
        return None, [warning]
    if pc_count == 0:
        return None, []
    values, fractions = components.values[:, :pc_count].copy(), components.variance_fractions[:pc_count]
    return replace(components, values=values, variance_fractions=fractions), []


def _is_single_chromosome(chromosomes: pd.Series) -> bool:
    """Unmapped markers, on chromosome 0, are assumed to be genome-wide."""
    sizes = chromosomes[chromosomes != "0"].value_counts()
    return bool((sizes > MAX_CHROMOSOME_FRACTION * len(chromosomes)).any())


def _check_ancestry_variants(chromosomes: pd.Series) -> Diagnostic | None:
    """Return a warning if PCs of the LD-pruned variants on `chromosomes` would describe single loci."""
    if len(chromosomes) < MIN_ANCESTRY_VARIANTS:
        cause = "too_few_variants"
        reason = Message(
            "only {variant_count:,} common variants are independent, and {min_count} are required",
            variant_count=len(chromosomes),
            min_count=MIN_ANCESTRY_VARIANTS,
        )
    elif _is_single_chromosome(chromosomes):
        cause, reason = "single_chromosome", Message("the variants are from one chromosome")
    else:
        return None
    return create_warning(
        "ancestry_not_adjusted",
        "Ancestry is not adjusted for by PCs: {reason}, so PCs would absorb a score's true signal. List "
        "genome-wide PCs under `covariates` with `pcs: 0`, or set `pcs: 10` to use these variants anyway.",
        cause=cause,
        reason=reason,
    )


def _describe_pca(
    components: PrincipalComponents, requested_count: int, chromosomes: pd.Series
) -> list[Diagnostic]:
    pc_count = len(components.variance_fractions)
    sample_count, variant_count = SampleCount(len(components.fitted_indices)), len(chromosomes)
    diagnostics = [
        create_info(
            "pca_fitted",
            "PCs were fitted on {sample_count:,} samples and {variant_count:,} LD-pruned variants.",
            sample_count=sample_count,
            variant_count=variant_count,
        )
    ]
    if pc_count < requested_count:
        diagnostics.append(
            create_warning(
                "pca_fewer_components",
                "{sample_count:,} samples and {variant_count:,} LD-pruned variants determine only "
                "{pc_count} of the {requested_count} requested PCs.",
                sample_count=sample_count,
                variant_count=variant_count,
                pc_count=pc_count,
                requested_count=requested_count,
            )
        )
    if _is_single_chromosome(chromosomes):
        diagnostics.append(
            create_warning(
                "pca_single_chromosome",
                "The PCs are from one chromosome, so they also describe local haplotypes and can absorb true "
                "signal. If you have genome-wide PCs, list them as covariates and set `pcs: 0`.",
            )
        )
    return diagnostics


def _summarize_pcs(
    components: PrincipalComponents, sample_indices: Integers, min_cell_count: int
) -> ResultTables:
    fractions, pcs = components.variance_fractions, components.values[sample_indices]
    variance = pd.DataFrame({"pc": np.arange(1, len(fractions) + 1), "variance_share": fractions})
    densities = [
        ResultTables(pc_density=_bin_pc_pair(pcs, column, max(min_cell_count, 1)))
        for column in (0, 2)
        if column + 1 < len(fractions)
    ]
    return concat_tables([ResultTables(pc_variance=variance), *densities])


def _bin_pc_pair(pcs: Floats, column: int, min_cell_count: int) -> pd.DataFrame:
    """Return a 2D histogram of the PCs at `column` and `column + 1`, with (x, y) the center of each cell.

    The grid is the finest on which the cells with at least `min_cell_count` hold 90% of the samples.
    """
    for bin_count in (48, 32, 24, 16, 12, 8, 4):
        counts, x_edges, y_edges = np.histogram2d(pcs[:, column], pcs[:, column + 1], bin_count)
        if counts[counts >= min_cell_count].sum() >= 0.9 * len(pcs):
            break
    x_bins, y_bins = np.nonzero(counts >= min_cell_count)
    width, height = x_edges[1] - x_edges[0], y_edges[1] - y_edges[0]
    return pd.DataFrame(
        {
            "x_pc": column + 1,
            "y_pc": column + 2,
            "x": x_edges[x_bins] + width / 2,
            "y": y_edges[y_bins] + height / 2,
            "width": width,
            "height": height,
            "count": counts[x_bins, y_bins].astype(int),
        }
    )
