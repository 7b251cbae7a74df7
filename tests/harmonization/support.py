"""Simulated cohorts and external files, and shortcuts that harmonise one with the other."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import ndtr

from prsflow.harmonization.sumstats import harmonize_sumstats
from prsflow.harmonization.weights import harmonize_weights
from prsflow.io.scoring_files.catalog import ScoringFileInput
from prsflow.io.sumstats.metadata import SummaryStatisticsInput
from tests.support import create_genotypes

NON_PALINDROMIC_PAIRS = ["AG", "GA", "AC", "CA", "TG", "GT", "TC", "CT"]


def create_cohort(variant_count=200, sample_count=200, seed=0, **columns):
    """Return independent non-palindromic SNPs. `columns` overwrite the first rows of the variant table."""
    random = np.random.default_rng(seed)
    true_frequency = random.uniform(0.05, 0.95, variant_count)
    counts = random.binomial(2, true_frequency[:, None], (variant_count, sample_count)).astype(float)
    genotypes = create_genotypes(counts)
    pairs = random.choice(NON_PALINDROMIC_PAIRS, variant_count)
    variants = genotypes.variants.assign(
        effect_allele=[pair[0] for pair in pairs],
        other_allele=[pair[1] for pair in pairs],
        true_frequency=true_frequency,
    )
    for name, values in columns.items():
        variants.loc[: len(values) - 1, name] = values
    return replace(genotypes, variants=variants)


def create_ag_cohort(variant_count, sample_count=200):
    """Return SNPs whose counted allele is A and whose other allele is G."""
    return create_cohort(
        variant_count, sample_count, effect_allele=["A"] * variant_count, other_allele=["G"] * variant_count
    )


def create_uncalled_genotypes(ids, chromosomes, positions, counted_alleles, other_alleles):
    """Return genotypes with the given variants, and one sample whose calls are all missing."""
    genotypes = create_genotypes(np.full((len(ids), 1), np.nan))
    columns = {
        "id": ids,
        "chromosome": chromosomes,
        "effect_allele": counted_alleles,
        "other_allele": other_alleles,
    }
    columns = {name: np.asarray(values, str) for name, values in columns.items()}
    return replace(genotypes, variants=genotypes.variants.assign(**columns, position=np.asarray(positions)))


def create_weights_table(genotypes, seed=1):
    table = genotypes.variants[["id", "chromosome", "position", "effect_allele", "other_allele"]]
    table = table.rename(columns={"id": "rsID", "chromosome": "chr_name", "position": "chr_position"})
    return table.assign(effect_weight=np.random.default_rng(seed).normal(size=len(table)).round(4))


def create_gwas_table(genotypes, sample_size=100_000, trait_sd=1.0, seed=1):
    """Return GWAS-SSF statistics from the population that the cohort was sampled from."""
    variants = genotypes.variants
    frequency = variants["true_frequency"]
    standard_error = trait_sd / np.sqrt(2 * frequency * (1 - frequency) * sample_size)
    z = np.random.default_rng(seed).normal(0, 2, len(variants))
    return pd.DataFrame(
        {
            "chromosome": variants["chromosome"],
            "base_pair_location": variants["position"],
            "effect_allele": variants["effect_allele"],
            "other_allele": variants["other_allele"],
            "beta": z * standard_error,
            "standard_error": standard_error,
            "effect_allele_frequency": frequency,
            "p_value": 2 * ndtr(-np.abs(z)),
            "rsid": variants["id"],
            "n": sample_size,
        }
    )


def write_input(directory, content, preamble=""):
    """Write a table or text to a new file in `directory` and return its path. A path is passed through."""
    if not isinstance(content, pd.DataFrame | str):
        return content
    path = directory / f"file{len(list(directory.iterdir()))}.txt"
    path.write_text(
        preamble + (content if isinstance(content, str) else content.to_csv(sep="\t", index=False))
    )
    return path


def create_sumstats_input(path, **settings):
    defaults = {"columns": {}, "sample_size": None, "needs_sample_size": False}
    return SummaryStatisticsInput(path=str(path), **defaults | settings)


def create_scoring_file_input(path, columns=(), min_coverage=0):
    return ScoringFileInput(path=str(path), columns=dict(columns), min_coverage=min_coverage)


def load_weights(directory, content, genotypes, preamble="", min_coverage=0, columns=(), **settings):
    scoring_file = create_scoring_file_input(write_input(directory, content, preamble), columns, min_coverage)
    return next(harmonize_weights([scoring_file], genotypes, **settings))


def create_called_genotypes(ids, chromosomes, positions, counted_alleles, other_alleles, counts=None):
    """`counts` is [variants, samples]. The default is one sample that is heterozygous everywhere."""
    variants = create_uncalled_genotypes(ids, chromosomes, positions, counted_alleles, other_alleles).variants
    counts = np.ones((len(ids), 1)) if counts is None else np.array(counts, float)
    return replace(create_genotypes(counts), variants=variants)


def load_sumstats(directory, content, genotypes, genome_build=None, threads=1, **settings):
    return harmonize_sumstats(
        create_sumstats_input(write_input(directory, content), **settings),
        genotypes.variants,
        genotypes.compute_moments,
        genome=genotypes.genome,
        genome_build=genome_build,
        min_coverage=0.75,
        threads=threads,
    )
