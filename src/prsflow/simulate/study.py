"""Write a two-ancestry study with three external GWAS, a reference panel, an annotation and a config.

Only a fifth of the simulated variants are genotyped, so most causal variants are merely tagged, by LD that
differs between the populations A and B.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from scipy.special import ndtr

from prsflow.core.arrays import Floats, Integers
from prsflow.core.files import write_text
from prsflow.core.parallel import map_ordered
from prsflow.core.random import create_random_stream
from prsflow.domain.genotypes.blocks import Calls, QuantizedMatrix
from prsflow.io.genotypes.bed import write_bed
from prsflow.io.tables.writing import write_table
from prsflow.simulate.chromosomes import (
    AUTOSOME_MEGABASES,
    Population,
    allocate_variants,
    compute_mean_spacing,
    draw_chromosome,
    draw_genotypes,
)
from prsflow.simulate.cohort import prepare_directory, validate_ranges, write_headerless_tables
from prsflow.simulate.kernels import LABEL_COUNT

_VARIANTS_PER_TYPED_VARIANT = 5
_MIN_TYPED_FREQUENCY = 0.03
_SPACING_RATIO = 0.6  # Shortens the genome, so that the typed variants tag over half of the heritability.
_CAUSAL_FRACTION = 0.005
_ANCESTRY_CORRELATION = 0.9
_ANNOTATED_FRACTION, _ANNOTATION_ENRICHMENT, _ANNOTATION_RUN_LENGTH = 0.1, 9, 40
_PANEL_SIZE = 500
_MAX_GENOTYPES = 16 * 10**9  # Four per byte are held in memory.


@dataclass(frozen=True)
class _Chromosome:
    """The typed variants. `genetic_values` is [samples, (trait in A, trait in B, related trait)]."""

    bim: pd.DataFrame
    blocks: list[Calls]
    annotation: Integers
    genetic_values: Floats


def simulate_study(
    directory: str | Path,
    *,
    seed: int,
    threads: int,
    people: int = 6_000,
    variants: int = 22_000,
    gwas_people: int = 20_000,
    heritability: float = 0.3,
    trait_correlation: float = 0.7,
    target_overlap: float = 0.0,
    gwas_overlap: float = 0.0,
) -> None:
    """Write the study's files to `directory`, with a `config.yaml` that names them.

    Args:
        directory: The output directory, which is created if it does not exist.
        seed: The random seed.
        threads: The number of threads, on which the files do not depend.
        people: The number of samples in the cohort: a third of A, and the others of B.
        variants: The number of genotyped variants.
        gwas_people: The sample size of the two GWAS in A. The GWAS in B has a quarter of it.
        heritability: The heritability of both traits in each population.
        trait_correlation: The genetic correlation of the related trait with the cohort's trait. They share
            their causal variants, unless it is 0.
        target_overlap: The fraction of the cohort's samples of A that are in the trait's GWAS in A.
        gwas_overlap: The fraction of samples that the two GWAS in A share.
    """
    sample_count = people + 2 * _PANEL_SIZE + 2 * gwas_people + gwas_people // 4
    validate_ranges(
        people=(people, 20, 1_000_000),
        variants=(variants, 100, _MAX_GENOTYPES // max(sample_count, 1)),
        gwas_people=(gwas_people, 100, 1_000_000),
        heritability=(heritability, 0, 1),
        trait_correlation=(trait_correlation, -1, 1),
        target_overlap=(target_overlap, 0, min(1, gwas_people / max(people // 3, 1))),
        gwas_overlap=(gwas_overlap, 0, 1),
    )
    directory = Path(directory)
    prepare_directory(directory, variants * (people + 4 * _PANEL_SIZE) // 4)
    sizes = [
        people // 3,
        people - people // 3,
        _PANEL_SIZE,
        _PANEL_SIZE,
        gwas_people,
        gwas_people // 4,
        gwas_people,
    ]
    cohort_a, cohort_b, panel_a, panel_b, gwas_a, gwas_b, gwas_related = np.split(
        np.arange(sample_count), np.cumsum(sizes)[:-1]
    )
    origins = np.repeat([0, 1, 0, 1, 0, 1, 0], sizes)
    gwas_a = np.sort(np.r_[cohort_a[: round(target_overlap * len(cohort_a))], gwas_a][:gwas_people])
    gwas_related = np.sort(
        np.r_[gwas_a[::-1][: round(gwas_overlap * gwas_people)], gwas_related][:gwas_people]
    )

    rng = create_random_stream(seed, "simulate", "study")
    sample_ids = np.array([f"P{index + 1:06d}" for index in range(sample_count)], object)
    samples = pd.DataFrame(
        {
            "IID": sample_ids,
            "sex": rng.integers(1, 3, sample_count),
            "ancestry": np.array(["A", "B"])[origins],
        }
    )
    chromosomes = _draw_chromosomes(
        Population(samples, np.eye(2)[origins], np.zeros((0, 3), np.int64)),
        variants,
        trait_correlation,
        seed,
        threads,
    )
    bim = pd.concat([chromosome.bim for chromosome in chromosomes], ignore_index=True)
    blocks = [block for chromosome in chromosomes for block in chromosome.blocks]
    totals = np.sum([chromosome.genetic_values for chromosome in chromosomes], axis=0)
    genetic_values = np.column_stack([np.choose(origins, totals.T[:2]), totals[:, 2]])
    for origin in (0, 1):
        values = genetic_values[origins == origin]
        genetic_values[origins == origin] = (
            np.sqrt(heritability) * (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-12)
        )
    # The environments of the two traits are as correlated as their genetic values.
    noise = _draw_correlated(np.array([[1, trait_correlation], [trait_correlation, 1]]), sample_count, rng)
    trait, related_trait = (genetic_values + np.sqrt(1 - heritability) * noise).T

    cohort, reference = np.r_[cohort_a, cohort_b], np.r_[panel_a, panel_b]
    for name, indices in {
        "cohort": cohort,
        "reference": reference,
        "panel_a": panel_a,
        "panel_b": panel_b,
    }.items():
        _write_fileset(directory / f"{name}.bed", blocks, bim, samples.iloc[indices])
    for name, indices, values in (
        ("a", gwas_a, trait),
        ("b", gwas_b, trait),
        ("related", gwas_related, related_trait),
    ):
        write_table(
            _run_gwas(blocks, bim, indices, values[indices]), directory / f"gwas_{name}.tsv.gz", digits=6
        )
    annotation = np.concatenate([chromosome.annotation for chromosome in chromosomes])
    tables = {
        "phenotypes": samples.assign(height=np.round(170 + 9 * trait, 2)).iloc[cohort],
        "truth": samples[["IID"]].assign(height=genetic_values[:, 0]).iloc[cohort],
        "labels": samples[["IID"]].assign(population=samples["ancestry"]).iloc[reference],
        "annotations": pd.DataFrame({"id": bim[1], "regulatory": annotation}),
    }
    for name, table in tables.items():
        write_table(table, directory / f"{name}.tsv")
    _write_config(directory)


def _draw_correlated(correlation: Floats, count: int, rng: np.random.Generator) -> Floats:
    factor = np.linalg.cholesky(correlation + 1e-9 * np.eye(len(correlation)))
    return rng.normal(size=(count, len(correlation))) @ factor.T


def _draw_chromosomes(
    population: Population, typed_count: int, trait_correlation: float, seed: int, threads: int
) -> list[_Chromosome]:
    typed_counts = allocate_variants(typed_count, len(AUTOSOME_MEGABASES))
    spacing = _SPACING_RATIO * compute_mean_spacing(_VARIANTS_PER_TYPED_VARIANT * typed_count)
    loadings = np.array([1, _ANCESTRY_CORRELATION, trait_correlation])
    effect_correlation = np.outer(loadings, loadings)
    np.fill_diagonal(effect_correlation, 1)

    def draw(index: int) -> _Chromosome:
        rng = create_random_stream(seed, "simulate", "study", index)
        variant_count = _VARIANTS_PER_TYPED_VARIANT * typed_counts[index]
        chromosome = draw_chromosome(index + 1, variant_count, spacing, 2, rng)
        frequency = chromosome.arcs[:, :, 1].mean(axis=1) / LABEL_COUNT
        rare_mask = np.minimum(frequency, 1 - frequency) < _MIN_TYPED_FREQUENCY
        typed_mask = np.zeros(variant_count, bool)
        typed_mask[np.argsort(rng.random(variant_count) + rare_mask)[: typed_counts[index]]] = True
        annotation = (rng.random(variant_count) < _ANNOTATED_FRACTION)[
            np.arange(variant_count) // _ANNOTATION_RUN_LENGTH
        ]
        density = np.where(annotation, _ANNOTATION_ENRICHMENT, 1) / (
            1 + _ANNOTATED_FRACTION * (_ANNOTATION_ENRICHMENT - 1)
        )
        causal_mask = rng.random(variant_count) < _CAUSAL_FRACTION * density
        effects = _draw_correlated(effect_correlation, variant_count, rng)
        effects *= np.maximum(2 * frequency * (1 - frequency), 0.01)[:, None] ** -0.2
        effects *= causal_mask[:, None]
        if trait_correlation == 0:
            effects[:, 2] = rng.permutation(effects[:, 2])
            causal_mask = effects.any(axis=1)
        blocks, genetic_values, start = [], np.zeros((len(population.samples), 3)), 0
        for calls in draw_genotypes(chromosome, population, 0.0, rng):
            segment, start = slice(start, start + len(calls)), start + len(calls)
            if typed_mask[segment].any():
                blocks.append(calls.take(typed_mask[segment]))
            if causal_mask[segment].any():
                genetic_values += (
                    calls.take(causal_mask[segment]).to_dense().T @ effects[segment][causal_mask[segment]]
                )
        bim = chromosome.to_bim(_VARIANTS_PER_TYPED_VARIANT * int(typed_counts[:index].sum()))[typed_mask]
        return _Chromosome(bim, blocks, annotation[typed_mask].astype(np.int64), genetic_values)

    return list(map_ordered(draw, range(len(typed_counts)), threads))


def _write_fileset(path: Path, blocks: Sequence[Calls], bim: pd.DataFrame, samples: pd.DataFrame) -> None:
    write_bed(path, (block.select_samples(samples.index.to_numpy()) for block in blocks))
    write_headerless_tables(path.with_suffix(".bim"), [bim])
    fam = pd.DataFrame(dict(enumerate([samples["IID"], samples["IID"], 0, 0, samples["sex"], -9])))
    write_headerless_tables(path.with_suffix(".fam"), [fam])


def _run_gwas(
    blocks: Sequence[Calls], bim: pd.DataFrame, sample_indices: Integers, values: Floats
) -> pd.DataFrame:
    """Regress `values` on each polymorphic variant, and return the statistics in GWAS-SSF's columns."""
    centered, sample_count = values - values.mean(), len(values)
    matrix, by_block = QuantizedMatrix(centered[:, None]), []
    for block in blocks:
        calls = block.select_samples(sample_indices)
        moments = calls.compute_moments()
        by_block.append([moments.frequency, moments.variance, calls.compute_sums(matrix)[0][:, 0]])
    frequency, variance, products = np.concatenate(by_block, axis=1)
    squares = sample_count * np.where(variance > 0, variance, np.nan)
    beta = products / squares
    standard_error = np.sqrt((centered @ centered - beta * products) / (sample_count - 2) / squares)
    columns = {
        "chromosome": bim[0],
        "base_pair_location": bim[3],
        "effect_allele": bim[4],
        "other_allele": bim[5],
        "beta": beta,
        "standard_error": standard_error,
        "effect_allele_frequency": frequency,
        "p_value": 2 * ndtr(-np.abs(beta / standard_error)),
        "rsid": bim[1],
        "n": sample_count,
    }
    return pd.DataFrame(columns)[variance > 0]


def _write_config(directory: Path) -> None:
    def get_path(name: str) -> str:
        return str(directory / name)

    score = {
        "method": "bayes",
        "sumstats": [get_path(f"gwas_{name}.tsv.gz") for name in ("a", "b", "related")],
        "annotations": get_path("annotations.tsv"),
        "overlap": "none",
    }
    config = {
        "output": "results/multi_ancestry",
        "genotypes": get_path("cohort.bed"),
        "samples": get_path("phenotypes.tsv"),
        "reference": {"genotypes": get_path("reference.bed"), "labels": get_path("labels.tsv")},
        "covariates": ["sex"],
        "traits": {"height": {"type": "quantitative"}},
        "scores": {"ensemble": {"method": "ensemble"}, "joint": score},
    }
    write_text(directory / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
