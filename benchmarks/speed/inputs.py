"""Simulated inputs. Each is written once per size and seed, and is in the page cache during a timing."""

import os
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pgenlib
from scipy.special import expit

from benchmarks.speed.harness import Harness, Shape
from benchmarks.speed.stages import COVARIATES, read_trait
from prsflow.core.random import create_random_stream
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.gwas.association import run_gwas
from prsflow.io.genotypes.bed import write_bed
from prsflow.io.genotypes.opening import open_genotypes
from prsflow.io.tables.writing import write_table
from prsflow.qc import GenotypeCounts, count_genotypes

DISCOVERY_FRACTION = 0.8
CHROMOSOME = "10"  # Its fraction of the variants is close to the mean of the 22.


def read_tsv(path: Path, **options: object) -> pd.DataFrame:
    return pd.read_csv(path, sep="\t", **options)


def load_into_page_cache(*paths: Path) -> None:
    """Keep write-back, and the kernel's promotion of pages on their second read, out of the timing."""
    os.sync()
    for path in 2 * paths:
        with path.open("rb") as file:
            while file.read(2**24):
                pass


@dataclass(frozen=True)
class Cohort:
    harness: Harness
    shape: Shape
    directory: Path

    @classmethod
    def from_shape(cls, harness: Harness, shape: Shape, missing_rate: float = 0.01) -> Cohort:
        cohort = cls(
            harness,
            shape,
            harness.work_directory / f"{shape.sample_count}x{shape.variant_count}-missing{missing_rate}",
        )
        if not cohort.discovery_path.exists():
            sizes = (
                "--people",
                shape.sample_count,
                "--variants",
                shape.variant_count,
                "--missing",
                missing_rate,
            )
            harness.time_prsflow(
                "simulate",
                *sizes,
                "--seed",
                harness.seed,
                "-o",
                cohort.directory,
                stale_paths=[cohort.directory],
            )
            cohort._write_discovery()
        load_into_page_cache(cohort.bed_path)
        return cohort

    @property
    def prefix(self) -> Path:
        return self.directory / "cohort"

    @property
    def bed_path(self) -> Path:
        return self.directory / "cohort.bed"

    @property
    def discovery_path(self) -> Path:
        """The traits and 12 covariates of the first 80% of the samples."""
        return self.directory / "discovery.tsv"

    def read_phenotypes(self) -> pd.DataFrame:
        """Return the traits and 12 covariates. As with PCs, axis1 follows ancestry and the rest are noise."""
        table = read_tsv(self.directory / "phenotypes.tsv")
        table[COVARIATES[2:]] = create_random_stream(self.harness.seed, "axes").normal(
            0, 0.1, (len(table), 10)
        )
        table["axis1"] += table.pop("ancestry").map({"A": 0, "admixed": 0.5, "B": 1})
        return table

    def _write_discovery(self) -> None:
        table = self.read_phenotypes().head(int(DISCOVERY_FRACTION * self.shape.sample_count))
        table.insert(0, "FID", table["IID"])
        write_table(table, self.discovery_path, digits=6)

    @cached_property
    def genotypes(self) -> Genotypes:
        return open_genotypes([self.bed_path])

    @cached_property
    def common_counts(self) -> GenotypeCounts:
        """The genotype counts of the variants with a minor allele frequency of at least 1%."""
        variant_indices = np.arange(self.shape.variant_count)
        sample_mask = np.ones(self.shape.sample_count, bool)
        counts = count_genotypes(self.genotypes, variant_indices, sample_mask, self.harness.threads)
        return counts.take(counts.minor_allele_frequency >= 0.01)

    def run_gwas(self, variant_indices: np.ndarray) -> pd.DataFrame:
        _, trait = read_trait(str(self.discovery_path), "height", self.genotypes.samples)
        return run_gwas(self.genotypes, variant_indices, [trait], self.harness.threads)[0]

    def write_variant_list(self, variant_indices: np.ndarray) -> Path:
        path = self.harness.output_directory / "variants.txt"
        path.write_text("\n".join(self.genotypes.variants["id"].take(variant_indices)) + "\n")
        return path

    def draw_effects(self, score_count: int) -> pd.DataFrame:
        """Return [variants, scores] weights. The first scores are the same for any `score_count`."""
        values = create_random_stream(self.harness.seed, "weights").normal(
            0, 0.01, (score_count, self.shape.variant_count)
        )
        return pd.DataFrame(values.T.round(8)).add_prefix("s")

    def write_scoring_files(self, score_count: int) -> list[Path]:
        names = {"id": "rsID", "chromosome": "chr_name", "position": "chr_position"}
        variants = self.genotypes.variants.drop(columns="info").rename(columns=names)
        paths = [self.directory / f"s{index}.txt" for index in range(score_count)]
        for path, (_, effects) in zip(paths, self.draw_effects(score_count).items(), strict=True):
            if not path.exists():
                write_table(variants.assign(effect_weight=effects), path)
        return paths


def write_dosage_files(harness: Harness) -> tuple[Cohort, dict[str, tuple[Path, tuple[object, ...]]]]:
    """Write one cohort as if imputed. Return, by format, its path and plink2's options to read it."""
    cohort = Cohort.from_shape(harness, harness.size.dosages, missing_rate=0)
    pgen, bgen, sample = (
        cohort.directory / f"imputed.{extension}" for extension in ("pgen", "bgen", "sample")
    )
    options = ("--pgen", pgen, "--pvar", pgen.with_suffix(".pvar"), "--psam", pgen.with_suffix(".psam"))
    if not bgen.exists():
        harness.time_plink2("--bfile", cohort.prefix, "--make-pgen")
        _move_output(harness, pgen.with_suffix(".pvar"), pgen.with_suffix(".psam"))
        _write_dosages(cohort, pgen)
        harness.time_plink2(*options, "--export", "bgen-1.2", "bits=8", "ref-first", "id-paste=iid")
        _move_output(harness, sample, bgen)
    load_into_page_cache(pgen, bgen)
    return cohort, {
        "pgen": (pgen, options),
        "BGEN": (bgen, ("--bgen", bgen, "ref-first", "--sample", sample)),
    }


def _write_dosages(cohort: Cohort, path: Path) -> None:
    """Three calls in ten are uncertain, and move up to half way to the variant's mean."""
    rng = create_random_stream(cohort.harness.seed, "dosages")
    variant_indices = np.arange(cohort.shape.variant_count)
    with pgenlib.PgenWriter(bytes(path), *cohort.shape, False, dosage_present=True) as writer:
        for chunk in cohort.genotypes.split_chunks(variant_indices):
            calls = cohort.genotypes.read(variant_indices[chunk]).to_dense()
            shrinkage = np.maximum(rng.random(calls.shape, np.float32) - 0.7, 0) / 0.6
            writer.append_dosages_batch(calls + shrinkage * (calls.mean(axis=1, keepdims=True) - calls))


def write_first_sample(cohort: Cohort) -> Path:
    """Write a PLINK 1 fileset of the cohort's first sample."""
    path = cohort.directory / "first.bed"
    blocks = cohort.genotypes.map_blocks(
        lambda block, _: block.to_calls().select_samples(np.arange(1)),
        np.arange(cohort.shape.variant_count),
        cohort.harness.threads,
    )
    write_bed(path, blocks)
    shutil.copy(cohort.prefix.with_suffix(".bim"), path.with_suffix(".bim"))
    path.with_suffix(".fam").write_text(cohort.prefix.with_suffix(".fam").read_text().splitlines()[0] + "\n")
    return path


def write_vcf_file(cohort: Cohort) -> Path:
    path = cohort.directory / "cohort.vcf.gz"
    if not path.exists():
        cohort.harness.time_plink2("--bfile", cohort.prefix, "--export", "vcf", "bgz", "id-paste=iid")
        _move_output(cohort.harness, path)
    load_into_page_cache(path)
    return path


def _move_output(harness: Harness, *paths: Path) -> None:
    for path in paths:
        (harness.output_directory / f"peer{''.join(path.suffixes)}").rename(path)


def write_scored_samples(harness: Harness, sample_count: int) -> Path:
    """Write a table with a score, 12 covariates and the three traits."""
    path = harness.work_directory / f"scored{sample_count}.tsv"
    if not path.exists():
        rng = create_random_stream(harness.seed, "scored", sample_count)
        table = pd.DataFrame(rng.normal(size=(sample_count, 13)), columns=["score", *COVARIATES])
        table.insert(0, "IID", [f"P{index}" for index in range(sample_count)])
        table["sex"] = rng.integers(2, size=sample_count)
        predictor = 0.5 * table["score"] + 0.4 * table["age"] + 0.2 * table["sex"]
        onset, censoring = rng.exponential(100 / np.exp(predictor)), rng.uniform(8, 15, sample_count)
        table["height"] = predictor + rng.normal(size=sample_count)
        table["t2d"] = rng.binomial(1, expit(predictor - 2.4))
        table["cad_event"] = 1 * (onset < censoring)
        table["cad_years"] = np.minimum(onset, censoring).round(3) + 0.001
        write_table(table, path, digits=6)
    load_into_page_cache(path)
    return path


def write_external_statistics(cohort: Cohort, row_count: int) -> Path:
    """Write the cohort's GWAS, padded to `row_count` with copies at positions and IDs that it lacks."""
    path = cohort.directory / f"external{row_count}.tsv.gz"
    if not path.exists():
        statistics = cohort.run_gwas(cohort.common_counts.variant_indices).join(
            cohort.genotypes.variants, on="variant_index"
        )
        copy_indices, row_indices = np.divmod(np.arange(row_count), len(statistics))
        statistics = statistics.assign(
            p_value=10 ** -statistics["neg_log10_p"], effect_allele_frequency=statistics["frequency"]
        )
        alleles = ["effect_allele", "other_allele", "effect_allele_frequency"]
        table = statistics[["chromosome", *alleles, "beta", "standard_error", "p_value", "n"]].take(
            row_indices
        )
        table["base_pair_location"] = statistics["position"].to_numpy()[row_indices] + copy_indices
        table["rsid"] = "rs" + pd.array(
            statistics["variant_index"].to_numpy()[row_indices]
            + 1
            + copy_indices * cohort.shape.variant_count,
            "str",
        )
        write_table(table, path, digits=6, threads=cohort.harness.threads)
    load_into_page_cache(path)
    return path
