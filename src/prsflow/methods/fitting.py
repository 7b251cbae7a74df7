"""Fit every score of one trait: fit on the discovery set, select on the tuning set, and refit on both."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from types import MappingProxyType

import numpy as np
import pandas as pd

from prsflow.core.arrays import Integers
from prsflow.core.diagnostics import Diagnostic, SampleCount, create_info, create_warning
from prsflow.core.parallel import limit_blas_threads
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.results import ResultTables, concat_tables
from prsflow.domain.traits import DISCOVERY, TrainingTrait
from prsflow.domain.weights import Weights
from prsflow.ld.matrix import LDMatrix
from prsflow.ld.outliers import estimate_error_probabilities
from prsflow.methods.context import FitContext, GwasSource
from prsflow.methods.settings import ScoreSettings

TRAINING = "training"  # The discovery and tuning sets together.
MIN_RECOMMENDED_LD_SAMPLES = 200
MAX_PANEL_MISSING_FRACTION = 0.25  # Above it, the reference panel's coverage is a warning.


@dataclass(frozen=True)
class FitResult:
    """The weights by score, with the methods' tables and diagnostics."""

    weights: dict[str, Weights]
    tables: ResultTables


def fit_trait_weights(
    trait_name: str,
    *,
    scores: Mapping[str, ScoreSettings],
    seed: int,
    genotypes: Genotypes,
    ld: LDMatrix,
    passing_indices: Integers | None,
    fits: Sequence[TrainingTrait] | None,
    gwas: Mapping[tuple[int, str], pd.DataFrame],
    external_statistics: Mapping[str, pd.DataFrame],
    external_weights: Mapping[str, Weights],
    threads: int,
    external_ld: Mapping[str, LDMatrix] = MappingProxyType({}),
    annotations: Mapping[str, pd.DataFrame] = MappingProxyType({}),
) -> tuple[dict[tuple[str, str], list[Weights]], ResultTables]:
    """Return each score's weights in every fit, by trait and score, and the tables of the last fit.

    `gwas` is keyed by the index into `fits` and by DISCOVERY or TRAINING. `passing_indices` are the variants
    that pass quality control, and are given only if `ld` is from a reference panel. `external_statistics` is
    keyed as `ScoreSettings.get_gwas_entries` is, and so is `external_ld`, which overrides `ld`.
    """
    ld_indices = ld.variant_indices
    diagnostics: list[Diagnostic] = []
    panel_statistics = [table for key, table in external_statistics.items() if key not in external_ld]
    if passing_indices is not None and (tested := [*list(gwas.values())[:1], *panel_statistics]):
        diagnostics.append(_check_panel_coverage(ld_indices, passing_indices, tested))

    def filter_to_ld(table: pd.DataFrame) -> pd.DataFrame:
        return table[np.isin(table["variant_index"], ld_indices)].reset_index(drop=True)

    gwas = {key: filter_to_ld(table) for key, table in gwas.items()}
    external_statistics = dict(external_statistics)
    for name, score in scores.items():
        for key, entry in score.get_gwas_entries(name).items():
            if not entry.is_study:
                external_statistics[key], notes = _filter_external_statistics(
                    external_statistics[key],
                    external_ld.get(key, ld),
                    score.requirements.correlations,
                    threads,
                    score=name,
                    file_name=PurePath(entry.path).name,
                )
                diagnostics += notes
    results = [
        fit_weights(
            genotypes=genotypes,
            ld=ld,
            scores=scores,
            trait=trait,
            discovery=gwas.get((fit_index, DISCOVERY)),
            training=gwas.get((fit_index, TRAINING)),
            external_statistics=external_statistics,
            external_weights=external_weights,
            external_ld=external_ld,
            annotations=annotations,
            seed=seed,
            threads=threads,
        )
        for fit_index, trait in enumerate(fits or [None])
    ]
    weights = {
        (trait_name, name): [
            result.weights[name] for result in (results if score.is_fitted_in_cohort else results[-1:])
        ]
        for name, score in scores.items()
        if score.method
    }
    # Without training data, as for external statistics, `fit_weights` does not know the trait's name.
    return weights, concat_tables([*diagnostics, results[-1].tables]).with_labels(trait=trait_name)


def fit_weights(
    *,
    genotypes: Genotypes,
    ld: LDMatrix,
    scores: Mapping[str, ScoreSettings],
    trait: TrainingTrait | None,
    discovery: pd.DataFrame | None,
    training: pd.DataFrame | None,
    external_statistics: Mapping[str, pd.DataFrame],
    external_weights: Mapping[str, Weights],
    seed: int,
    threads: int,
    external_ld: Mapping[str, LDMatrix] = MappingProxyType({}),
    annotations: Mapping[str, pd.DataFrame] = MappingProxyType({}),
) -> FitResult:
    """Fit every score that has a method.

    `discovery` is the GWAS of the discovery set, and `training` that of the discovery and tuning sets.
    """
    trait_name = trait.data.name if trait else ""

    def create_study_source(statistics: pd.DataFrame | None, set_name: str) -> GwasSource | None:
        if trait is None or statistics is None:
            return None
        data = trait.discovery if set_name == DISCOVERY else trait.data
        return GwasSource(statistics, ld, (genotypes, data), seed, (trait_name, set_name), threads)

    entries = {
        key: entry for name, score in scores.items() for key, entry in score.get_gwas_entries(name).items()
    }
    context = FitContext(
        annotations=annotations,
        genotypes=genotypes,
        ld=ld,
        scores=scores,
        trait=trait,
        discovery_gwas=create_study_source(discovery, DISCOVERY),
        training_gwas=create_study_source(training, TRAINING),
        external_gwas={
            key: GwasSource(
                statistics,
                external_ld.get(key, ld),
                None,
                seed,
                (key,),
                threads,
                label=PurePath(entries[key].path).name if key in entries else key,
                identity=entries[key].identity if key in entries else key,
            )
            for key, statistics in external_statistics.items()
        },
        external_weights=external_weights,
        threads=threads,
    )
    weights, tables_by_score = {}, []
    for name, score in scores.items():
        if score.weight_method:
            with limit_blas_threads():  # BLAS rounding depends on the thread count.
                weights[name], tables = score.weight_method.fit(context, name, score)
            if score.needs_tuning and trait is None:
                template = "The score is tuned on a held-out fraction of its GWAS, without a tuning set."
                tables = concat_tables([tables, create_info("tuned_from_statistics", template)])
            tables = concat_tables([tables, *_check_weights(weights[name], external_ld.get(name, ld))])
            tables_by_score.append(tables.with_labels(trait=trait_name, score=name))
    return FitResult(weights, concat_tables(tables_by_score))


def _check_weights(weights: Weights, ld: LDMatrix) -> Iterator[Diagnostic]:
    if not len(weights):
        yield create_warning(
            "no_weights", "No variant has a weight, so the score is constant. If `p` is set, raise it."
        )
    if ld.sample_count < MIN_RECOMMENDED_LD_SAMPLES:
        yield create_warning(
            "small_ld_sample",
            "LD is estimated from only {sample_count} samples, so the weights are imprecise. Set a larger "
            "`ld_reference`.",
            sample_count=SampleCount(ld.sample_count),
        )


def _filter_external_statistics(
    table: pd.DataFrame, ld: LDMatrix, with_correlations: bool, threads: int, *, score: str, file_name: str
) -> tuple[pd.DataFrame, list[Diagnostic]]:
    """Drop the variants that have no LD or disagree with it, which the match log does not show."""
    covered, diagnostics = table[np.isin(table["variant_index"], ld.variant_indices)], []
    if len(covered) < len(table):
        diagnostics.append(
            create_info(
                "variants_without_ld",
                "{file_name}: {covered_count:,} of its {variant_count:,} matched variants pass quality "
                "control and have LD. Only those can have a weight.",
                score=score,
                file_name=file_name,
                covered_count=len(covered),
                variant_count=len(table),
            )
        )
    if with_correlations:
        covered = covered.assign(reliability=1 - estimate_error_probabilities(covered, ld, threads))
    if with_correlations and (is_outlier := covered["reliability"] == 0).any():
        covered = covered[~is_outlier]
        diagnostics.append(
            create_info(
                "ld_outliers",
                "{file_name}: {variant_count:,} variants are excluded because their statistics disagree with "
                "those of their neighbours in LD.",
                score=score,
                file_name=file_name,
                variant_count=int(is_outlier.sum()),
            )
        )
    return covered.reset_index(drop=True), diagnostics


def _check_panel_coverage(
    ld_indices: Integers, passing_indices: Integers, statistics: Sequence[pd.DataFrame]
) -> Diagnostic:
    tested_indices = np.concatenate([table["variant_index"] for table in statistics])
    panel_mask = np.isin(passing_indices[np.isin(passing_indices, tested_indices)], ld_indices)
    template = "`ld_reference` has {covered_count:,} of the {variant_count:,} variants available for fitting."
    covered_count, variant_count = int(panel_mask.sum()), len(panel_mask)
    if variant_count - covered_count <= MAX_PANEL_MISSING_FRACTION * variant_count:
        return create_info(
            "ld_reference_coverage", template, covered_count=covered_count, variant_count=variant_count
        )
    return create_warning(
        "ld_reference_low_coverage",
        template + " The others have no weight. Check that it covers every chromosome; if it is meant to "
        "select the variants, list them in `qc.variants`.",
        covered_count=covered_count,
        variant_count=variant_count,
    )
