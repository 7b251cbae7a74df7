"""Write a simulated cohort: genotypes, traits, true genetic values, relatives and an external score."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from prsflow.core.errors import InputError
from prsflow.core.files import open_atomic
from prsflow.core.parallel import map_ordered
from prsflow.core.random import create_random_stream
from prsflow.domain.genotypes.blocks import Calls
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.weights import Weights
from prsflow.io.genotypes.bed import BED_MAGIC
from prsflow.io.genotypes.opening import open_genotypes
from prsflow.io.scoring_files.writer import write_scoring_file
from prsflow.io.tables.writing import write_table
from prsflow.simulate.chromosomes import (
    AUTOSOME_MEGABASES,
    MAX_POPULATIONS,
    Population,
    allocate_variants,
    compute_mean_spacing,
    draw_chromosome,
    draw_genotypes,
    draw_population,
)
from prsflow.simulate.traits import compute_frequencies, simulate_traits

_MAX_SAMPLES, _MAX_VARIANTS = 10_000_000, 100_000_000
_PUBLISHED_NOISE_RATIO = 2.0


def simulate_cohort(
    directory: str | Path,
    *,
    people: int,
    variants: int,
    seed: int,
    threads: int,
    missing: float = 0.01,
    causal_share: float = 0.02,
    heritability: float = 0.4,
    populations: int = 2,
    admixed_share: float = 0.1,
    relatives: float = 0.02,
    chromosomes: int = 22,
) -> None:
    """Write a PLINK 1 fileset, phenotypes, their true genetic values and a scoring file to `directory`.

    Args:
        directory: The output directory, which is created if it does not exist.
        people: The number of samples.
        variants: The number of variants.
        seed: The random seed.
        threads: The number of threads, on which the files do not depend.
        missing: The fraction of calls that are missing.
        causal_share: The fraction of variants that affect each trait.
        heritability: The fraction of each trait's liability variance that is genetic.
        populations: The number of ancestral populations.
        admixed_share: The fraction of samples with admixed ancestry.
        relatives: The number of related pairs per sample.
        chromosomes: The number of autosomes.
    """
    validate_ranges(
        people=(people, 2, _MAX_SAMPLES),
        variants=(variants, 1, _MAX_VARIANTS),
        missing=(missing, 0, 0.9),
        causal_share=(causal_share, 0, 1),
        heritability=(heritability, 0, 1),
        populations=(populations, 1, MAX_POPULATIONS),
        admixed_share=(admixed_share, 0, 1),
        relatives=(relatives, 0, 0.5),
        chromosomes=(chromosomes, 1, len(AUTOSOME_MEGABASES)),
    )
    directory = Path(directory)
    prepare_directory(directory, variants * -(-people // 4))
    rng = create_random_stream(seed, "simulate", "people")
    population = draw_population(people, populations, admixed_share, relatives, rng)
    variant_counts = allocate_variants(variants, min(chromosomes, variants))
    _write_fileset(directory / "cohort.bed", population, variant_counts.tolist(), missing, seed, threads)
    write_table(population.build_relatives_table(), directory / "relatives.tsv")

    genotypes = open_genotypes([directory / "cohort.bed"])
    traits = simulate_traits(
        genotypes, seed=seed, threads=threads, causal_share=causal_share, heritability=heritability
    )
    traits.phenotypes.insert(3, "ancestry", population.samples["ancestry"])
    write_table(traits.phenotypes, directory / "phenotypes.tsv")
    write_table(traits.truth, directory / "truth.tsv")
    write_table(traits.build_effects_table(genotypes.variants), directory / "effects.tsv")
    _write_published_score(directory / "published.txt.gz", genotypes, traits.weights["t2d"], seed, threads)


def validate_ranges(**arguments: tuple[float, float, float]) -> None:
    errors = [
        f"{name} is {value:,}, but must be from {minimum:,} to {maximum:,}."
        for name, (value, minimum, maximum) in arguments.items()
        if not minimum <= value <= maximum
    ]
    if errors:
        raise InputError(*errors)


def prepare_directory(directory: Path, required_bytes: int) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"The directory {directory} cannot be created: {error.strerror}. Use another path."
        ) from None
    if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
        raise InputError(
            f"The genotypes require {required_bytes / 1e9:,.1f} GB, and {directory} has "
            f"{free_bytes / 1e9:,.1f} GB free. Reduce `people` or `variants`, or use another directory."
        )


def _write_fileset(
    path: Path,
    population: Population,
    variant_counts: list[int],
    missing_rate: float,
    seed: int,
    threads: int,
) -> None:
    """Write chromosomes in parallel: each has a separate random stream and byte range of the .bed file."""
    sample_count, population_count = population.proportions.shape
    spacing = compute_mean_spacing(sum(variant_counts))

    def write_chromosome(index: int) -> pd.DataFrame:
        rng = create_random_stream(seed, "simulate", "chromosome", index)
        first_variant_index = sum(variant_counts[:index])
        chromosome = draw_chromosome(index + 1, variant_counts[index], spacing, population_count, rng)
        blocks = draw_genotypes(chromosome, population, missing_rate, rng)
        _write_bed_records(bed_path, first_variant_index * -(-sample_count // 4), blocks)
        return chromosome.to_bim(first_variant_index)

    with open_atomic(path) as bed_path:
        bed_path.write_bytes(BED_MAGIC)
        bim_tables = map_ordered(write_chromosome, range(len(variant_counts)), threads)
        write_headerless_tables(path.with_suffix(".bim"), bim_tables)
    sample_ids, sex = population.samples["IID"], population.samples["sex"]
    fam_table = pd.DataFrame(dict(enumerate([sample_ids, sample_ids, 0, 0, sex, -9])))
    write_headerless_tables(path.with_suffix(".fam"), [fam_table])


def _write_bed_records(path: Path, offset: int, blocks: Iterable[Calls]) -> None:
    with path.open("r+b") as file:
        file.seek(len(BED_MAGIC) + offset)
        for block in blocks:
            records = block.packed[:, : -(-block.sample_count // 4)].copy()
            records[:, -1] &= 0xFF >> 2 * (-block.sample_count % 4)
            file.write(records.data)


def write_headerless_tables(path: Path, tables: Iterable[pd.DataFrame]) -> None:
    with open_atomic(path) as temporary, temporary.open("w", newline="") as file:
        for table in tables:
            table.to_csv(file, sep="\t", header=False, index=False, lineterminator="\n")


def _write_published_score(
    path: Path, genotypes: Genotypes, true_weights: Weights, seed: int, threads: int
) -> None:
    """Write the causal variants and as many random ones, with noise of twice the true effects' variance."""
    rng = create_random_stream(seed, "simulate", "published")
    random_indices = rng.choice(len(genotypes.variants), len(true_weights), replace=False)
    variant_indices = np.union1d(true_weights.variant_indices, random_indices)
    frequency = compute_frequencies(genotypes, variant_indices, threads)
    effects = np.zeros(len(variant_indices))
    effects[np.searchsorted(variant_indices, true_weights.variant_indices)] = true_weights.by_dosage[:, 1]
    variances = np.maximum(2 * frequency * (1 - frequency), 0.01)
    noise_sd = np.sqrt(_PUBLISHED_NOISE_RATIO * (np.mean(variances * effects**2) or 1) / variances)
    weights = Weights.from_effects(variant_indices, effects + rng.normal(0, noise_sd), frequency)
    write_scoring_file(
        path,
        weights,
        genotypes.variants,
        name="published",
        trait="t2d",
        genome_build=None,
        comment="Simulated.",
    )
