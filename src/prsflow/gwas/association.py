"""A genome-wide association study of many traits, from one pass over the genotypes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers
from prsflow.core.parallel import limit_blas_threads, map_ordered
from prsflow.domain.genotypes.blocks import Block
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.traits import TraitData
from prsflow.gwas.linear import LinearScan, group_traits
from prsflow.gwas.scan import Estimates, Scan, stack_columns

if TYPE_CHECKING:  # A fixed model of a quantitative trait avoids the cost of these imports.
    from prsflow.gwas.mixed.random_effects import ScoreAdjustment
    from prsflow.gwas.null_model import NullModel

MAX_MATRIX_VALUES = 2**26  # About 1 GB. Traits that need a larger matrix are divided among several passes.


@dataclass(frozen=True)
class AssociationModel:
    """A trait with its fitted null model, against which any shard of the variants can be tested.

    `null_model` is None for least squares and for an untestable trait. `adjustment` adds a random
    effect, strata or both.
    """

    trait: TraitData
    null_model: NullModel | None = None
    adjustment: ScoreAdjustment | None = None

    @classmethod
    def from_trait(cls, trait: TraitData) -> Self:
        """Fit the model with fixed effects only."""
        is_linear = trait.outcome.family.select(quantitative=True, binary=False, survival=False)
        if is_linear or compute_effective_size(trait) == 0:
            return cls(trait)
        from prsflow.gwas.null_model import fit_null_model

        return cls(trait, fit_null_model(trait))

    @property
    def name(self) -> str:
        return "mixed" if self.adjustment and self.adjustment.has_random_effect else "fixed"


def run_gwas(
    genotypes: Genotypes, variant_indices: Integers, traits: Sequence[TraitData], threads: int
) -> list[pd.DataFrame]:
    """Return the tables of `scan_models` for models with fixed effects only, ignoring any strata."""
    models = list(map_ordered(AssociationModel.from_trait, traits, threads))
    return scan_models(genotypes, variant_indices, models, threads)


def scan_models(
    genotypes: Genotypes, variant_indices: Integers, models: Sequence[AssociationModel], threads: int
) -> list[pd.DataFrame]:
    """Return a table per model, with a row per variant.

    The columns are variant_index, beta, standard_error, z, neg_log10_p, frequency, n, n_effective and model.
    beta is per copy of the counted allele: a difference, a log odds ratio or a log hazard ratio. A missing
    call is imputed by the variant's mean in the trait's samples. Estimates are NaN for an untestable variant.
    n_effective is the size of an unrelated, quantitative or balanced study whose fixed model has the same
    power. Shards that consist of complete chunks of `genotypes` give bit-identical results to one call.
    """
    cohort_size = genotypes.sample_count
    results = [np.full((len(Estimates._fields), len(variant_indices)), np.nan) for _ in models]
    efficiencies: list[Floats | float] = [1.0] * len(models)
    for batch in _iter_fixed_batches(models, cohort_size):
        model_indices, scans = _create_scans(batch, cohort_size, threads)
        for chunk, estimates in _run_scans(genotypes, variant_indices, scans, threads):
            for index, estimate in zip(model_indices, estimates, strict=True):
                results[index][:, chunk] = estimate
    for index, model in enumerate(models):
        if model.adjustment:
            from prsflow.gwas.mixed.scan import MixedScan, scan_variants

            with limit_blas_threads():
                scan = MixedScan(model.trait, model.null_model, model.adjustment, cohort_size)
            results[index], efficiencies[index] = scan_variants(genotypes, variant_indices, scan, threads)
    return [_build_table(variant_indices, *row) for row in zip(results, models, efficiencies, strict=True)]


def compute_effective_size(trait: TraitData) -> float:
    """Return the sample size of a quantitative or balanced case-control study with the same power."""
    case_count = trait.outcome.case_count
    if case_count is None:
        return float(len(trait))
    control_fraction = 1 - case_count / max(len(trait), 1) if trait.outcome.family.has_controls else 1
    return 4.0 * case_count * control_fraction


def _iter_fixed_batches(
    models: Sequence[AssociationModel], cohort_size: int
) -> Iterator[dict[int, AssociationModel]]:
    """Yield the testable fixed models, by index, in batches of at most MAX_MATRIX_VALUES."""
    batch: dict[int, AssociationModel] = {}
    value_count = 0
    for index, model in enumerate(models):
        if model.adjustment or compute_effective_size(model.trait) == 0:
            continue
        size = cohort_size * (model.trait.covariates.shape[1] + 4)
        if batch and value_count + size > MAX_MATRIX_VALUES:
            yield batch
            batch, value_count = {}, 0
        batch[index] = model
        value_count += size
    if batch:
        yield batch


def _create_scans(
    models: dict[int, AssociationModel], cohort_size: int, threads: int
) -> tuple[list[int], list[Scan]]:
    """Return the models' indices in the order of the scans' results, and the scans."""
    traits = {index: model.trait for index, model in models.items() if not model.null_model}
    null_models = {index: model.null_model for index, model in models.items() if model.null_model}
    groups = group_traits(traits, cohort_size)
    scans: list[Scan] = list(
        map_ordered(
            lambda group: LinearScan(group, [traits[index] for index in group.trait_indices]), groups, threads
        )
    )
    if null_models:
        from prsflow.gwas.likelihood import LikelihoodScan

        scans += map_ordered(lambda model: LikelihoodScan(model, cohort_size), null_models.values(), threads)
    return [index for group in groups for index in group.trait_indices] + list(null_models), scans


def _run_scans(
    genotypes: Genotypes, variant_indices: Integers, scans: Sequence[Scan], threads: int
) -> Iterator[tuple[slice, list[Estimates]]]:
    matrix, spans = stack_columns([scan.build_columns() for scan in scans], genotypes.sample_count)

    def test_block(block: Block, chunk: slice) -> tuple[slice, list[Estimates]]:
        called, missing = block.compute_sums(matrix)
        return chunk, [
            estimates
            for scan, span in zip(scans, spans, strict=True)
            for estimates in scan.test_block(block, called[:, span], missing[:, span])
        ]

    return genotypes.map_blocks(test_block, variant_indices, threads)


def _build_table(
    variant_indices: Integers, results: Floats, model: AssociationModel, efficiency: Floats | float
) -> pd.DataFrame:
    estimates = dict(zip(Estimates._fields, results, strict=True))
    sizes = {"n": len(model.trait), "n_effective": efficiency * compute_effective_size(model.trait)}
    names = pd.Categorical([model.name], categories=["fixed", "mixed"]).repeat(len(variant_indices))
    columns = {"variant_index": np.asarray(variant_indices, np.int64), **estimates, **sizes, "model": names}
    return pd.DataFrame(columns, copy=False)
