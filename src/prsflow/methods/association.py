"""Choose and fit a trait's null model for the GWAS. It is here because its offset is a `bayes` fit."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from prsflow.core.arrays import Floats, Integers
from prsflow.core.parallel import limit_blas_threads
from prsflow.core.random import create_random_stream
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.traits import TraitData
from prsflow.gwas.association import AssociationModel, compute_effective_size, run_gwas
from prsflow.gwas.mixed.relationship import Relatedness, RelationshipOperator, measure_relatedness
from prsflow.stats.outcome_families import QUANTITATIVE
from prsflow.stats.outcomes import Outcome

if TYPE_CHECKING:
    from prsflow.gwas.mixed.random_effects import PolygenicFit, ScoreAdjustment

# At a heritability of 0.5, this relatedness inflates the fixed model's null chi-squares by 2.5%.
MAX_FIXED_RELATEDNESS = 0.05
# In fewer samples a mixture prior adds little power, and the model is the standard linear mixed model.
MIN_OFFSET_SAMPLES = 5_000
# Above this relatedness, an offset from banded LD shrinks the tested effects, by up to 9% in sibling pairs.
MAX_BANDED_RELATEDNESS = 0.1
MAX_EXACT_GENOTYPES = 10**9
# Longer than for weights: the offset's Monte Carlo error is noise in every test.
OFFSET_STAGES = ((20, 10), (5, 15), (5, 20), (5, 100))


def fit_association_model(
    genotypes: Genotypes,
    variant_indices: Integers,
    trait: TraitData,
    *,
    model: Literal["auto", "mixed", "fixed"] = "auto",
    seed: int,
    threads: int,
) -> AssociationModel:
    """Fit the null model of `trait`, for `scan_models`. `variant_indices` are those of all shards.

    `auto` is mixed if the samples are related or structured beyond the covariates. The model is fixed
    whenever the trait or the variants have no variance for a random effect to explain.
    """
    with limit_blas_threads():  # BLAS rounding depends on the thread count.
        fixed_model = AssociationModel.from_trait(trait)
        if not compute_effective_size(trait) or not len(variant_indices):
            return fixed_model
        values = fixed_model.null_model.residuals if fixed_model.null_model else trait.outcome.value
        adjustment = None
        if model != "fixed":
            relatedness = measure_relatedness(genotypes, variant_indices, trait)
            if model == "mixed" or relatedness.is_above(MAX_FIXED_RELATEDNESS):
                adjustment = _fit_mixed(genotypes, variant_indices, trait, values, relatedness, seed, threads)
        if trait.strata is not None and np.ptp(values):
            from prsflow.gwas.mixed.random_effects import condition_on_strata

            adjustment = condition_on_strata(genotypes, variant_indices, trait, values, adjustment, threads)
        return replace(fixed_model, adjustment=adjustment)


def _fit_mixed(
    genotypes: Genotypes,
    variant_indices: Integers,
    trait: TraitData,
    values: Floats,
    relatedness: Relatedness,
    seed: int,
    threads: int,
) -> ScoreAdjustment | None:
    from prsflow.gwas.mixed.random_effects import fit_random_effects, mask_uninformative

    operator = RelationshipOperator.from_trait(genotypes, variant_indices, trait, threads)
    values = mask_uninformative(values, trait)
    residual = operator.projection.apply(values - values[0])
    has_variance = residual.std() > 1e-9 * (values - values[0]).std()
    if not has_variance or not len(operator.variant_indices) or operator.projection.degrees_of_freedom < 2:
        return None
    random, polygenic_fit = create_random_stream(seed, "mixed model", trait.name), None
    if compute_effective_size(trait) >= MIN_OFFSET_SAMPLES:
        polygenic_fit = _fit_polygenic(operator, trait, residual, relatedness, seed, random)
    return fit_random_effects(operator, variant_indices, residual, polygenic_fit, relatedness, random)


def _fit_polygenic(
    operator: RelationshipOperator,
    trait: TraitData,
    residual: Floats,
    relatedness: Relatedness,
    seed: int,
    random: np.random.Generator,
) -> PolygenicFit | None:
    """Return the `bayes` fit of `residual`; None if no sampler is both affordable and accurate."""
    from prsflow.gwas.mixed.random_effects import PolygenicFit
    from prsflow.ld.matrix import open_ld, write_ld
    from prsflow.methods.bayesian.regression import UnstableFitError, fit_bayes

    genotypes, variant_indices, threads = operator.genotypes, operator.variant_indices, operator.threads
    is_related = relatedness.is_above(MAX_BANDED_RELATEDNESS)
    if is_related and len(trait) * len(variant_indices) > MAX_EXACT_GENOTYPES:
        return None
    trait = replace(trait, outcome=Outcome(QUANTITATIVE, residual))
    (statistics,) = run_gwas(genotypes, variant_indices, [trait], threads)
    covariates = np.zeros((genotypes.sample_count, trait.covariates.shape[1]))
    covariates[trait.sample_indices] = trait.covariates
    # The study's LD file is not used: it may be from a reference panel, and holds other samples and variants.
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "ld")
        write_ld(
            path, genotypes, variant_indices, trait.sample_indices, pcs=covariates, seed=seed, threads=threads
        )
        try:
            fit = fit_bayes(
                statistics,
                open_ld([path]),
                individual_data=(genotypes, trait),
                always_exact=is_related,
                stages=OFFSET_STAGES,
                random=random,
                threads=threads,
            )
        except UnstableFitError:
            return None
    if fit.data_level != "individual" or fit.ld_shrinkage > 0.1:
        return None
    effects = np.zeros(len(variant_indices))
    effects[np.searchsorted(variant_indices, fit.weights.variant_indices)] = fit.weights.by_dosage[:, 1]
    return PolygenicFit(effects, complexity=(fit.heritability - fit.explained_variance) / fit.noise_variance)
