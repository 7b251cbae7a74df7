"""Check the mixed-model GWAS: its calibration, its agreement with GEMMA, and its power beside BOLT-LMM.

python -m benchmarks.mixed_model {mice,gemma,soybean} --data DIRECTORY
python -m benchmarks.mixed_model {sibships,bolt} [--samples N] [--variants N]
"""

import argparse
import os
import resource
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.traits import TraitData
from prsflow.domain.weights import Weights
from prsflow.gwas.association import scan_models
from prsflow.io.genotypes.opening import open_genotypes
from prsflow.methods.association import fit_association_model
from prsflow.scoring.scores import compute_scores
from prsflow.simulate.cohort import simulate_cohort
from prsflow.stats.outcome_families import QUANTITATIVE
from prsflow.stats.outcomes import Outcome
from tests.gwas.cohorts import create_trait, simulate_liability_outcome, simulate_sibships

Rows = Iterator[dict[str, Any]]


def run_model(
    genotypes: Genotypes, indices: Integers, trait: TraitData, model: Literal["auto", "mixed", "fixed"]
) -> pd.DataFrame:
    fitted = fit_association_model(genotypes, indices, trait, model=model, seed=1, threads=1)
    return scan_models(genotypes, indices, [fitted], 1)[0]


def select_common_variants(genotypes: Genotypes) -> Integers:
    frequency = genotypes.compute_moments(np.arange(genotypes.variant_count)).frequency
    return np.flatnonzero(np.abs(frequency - 0.5) < 0.49)


def simulate_liability(
    genotypes: Genotypes, causal_indices: Integers, heritability: float, random: np.random.Generator
) -> Floats:
    """Return a trait with variance 1."""
    moments = genotypes.compute_moments(causal_indices)
    effects = random.normal(size=len(causal_indices)) / np.sqrt(moments.variance)
    genetic = compute_scores(
        genotypes, [Weights.from_effects(causal_indices, effects, moments.frequency)], 1
    )[:, 0]
    scale = np.sqrt(heritability) / genetic.std()
    noise = np.sqrt(1 - heritability) * random.normal(size=len(genetic))
    return scale * (genetic - genetic.mean()) + noise


def measure_calibration(
    genotypes: Genotypes, outcomes: list[tuple[str, float]], options: argparse.Namespace
) -> Rows:
    """Simulate causal variants on odd chromosomes only, and count small p-values on even ones."""
    indices = select_common_variants(genotypes)
    null_mask: Mask = genotypes.genome.encode_chromosomes(genotypes.variants["chromosome"])[indices] % 2 == 0
    for family_name, case_fraction in outcomes:
        random = np.random.default_rng(options.seed)
        tables: dict[Any, list[Floats]] = {"fixed": [], "auto": []}
        for _ in range(options.replicates):
            causal_indices = np.sort(random.choice(indices[~null_mask], len(indices) // 40, replace=False))
            liability = simulate_liability(genotypes, causal_indices, 0.6, random)
            trait = create_trait(simulate_liability_outcome(family_name, liability, case_fraction))
            for model, p_values in tables.items():
                p_values.append(10 ** -run_model(genotypes, indices, trait, model)["neg_log10_p"][null_mask])
        rates = {
            f"{model} p<{level}": np.mean(np.concatenate(p_values) < level)
            for model, p_values in tables.items()
            for level in (0.05, 0.001)
        }
        yield {"trait": family_name, "cases": case_fraction} | rates


def check_mice(options: argparse.Namespace, _: Path) -> Rows:
    genotypes = open_genotypes([options.data / "mice/mice.bed"])
    return measure_calibration(
        genotypes, [("quantitative", np.nan), ("binary", 0.3), ("survival", 0.3)], options
    )


def check_soybean(options: argparse.Namespace, _: Path) -> Rows:
    genotypes = open_genotypes([options.data / "soybean/soybean.bed"])
    return measure_calibration(genotypes, [("quantitative", np.nan)], options)


def check_sibships(options: argparse.Namespace, _: Path) -> Rows:
    genotypes = simulate_sibships(options.samples // 4, 4, options.variants, options.seed)
    outcomes = [
        ("quantitative", np.nan),
        ("binary", 0.3),
        ("survival", 0.3),
        ("binary", 0.02),
        ("survival", 0.02),
    ]
    return measure_calibration(genotypes, outcomes, options)


def run_gemma(
    prefix: Path, genotypes: Genotypes, indices: Integers, values: Floats, directory: Path
) -> pd.DataFrame:
    """Return GEMMA's Wald tests, each chromosome with a relationship matrix of all the others."""
    counts = genotypes.read(indices).to_dense(genotypes.compute_moments(indices).mean).astype(float)
    standardized = (counts - counts.mean(axis=1, keepdims=True)) / counts.std(axis=1, keepdims=True)
    variants, total = genotypes.variants.iloc[indices], standardized.T @ standardized
    pd.Series(values).to_csv(directory / "trait.txt", index=False, header=False, na_rep="NA")
    tables = []
    for chromosome in variants["chromosome"].unique():
        mask = (variants["chromosome"] == chromosome).to_numpy()
        kinship = (total - standardized[mask].T @ standardized[mask]) / (~mask).sum()
        np.savetxt(directory / "kinship.txt", kinship, fmt="%.6f")
        variants["id"][mask].to_csv(directory / "snps.txt", index=False, header=False)
        arguments = "-p trait.txt -k kinship.txt -snps snps.txt -lmm 1 -maf 0 -miss 1 -o loco"
        command = ["gemma", "-bfile", str(prefix.resolve()), *arguments.split()]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        tables.append(pd.read_csv(directory / "output/loco.assoc.txt", sep="\t", index_col="rs"))
    return pd.concat(tables).reindex(variants["id"]).reset_index()


def compare_with_gemma(options: argparse.Namespace, directory: Path) -> Rows:
    genotypes = open_genotypes([options.data / "mice/mice.bed"])
    indices, random = select_common_variants(genotypes), np.random.default_rng(options.seed)
    table = pd.read_csv(options.data / "mice/phenotypes.tsv", sep="\t", index_col="IID")
    traits = {
        "CD8": table["CD8"].reindex(genotypes.samples["IID"]).to_numpy(),
        "simulated": simulate_liability(
            genotypes, np.sort(random.choice(indices, 200, replace=False)), 0.5, random
        ),
    }
    for name, values in traits.items():
        trait = create_trait(Outcome(QUANTITATIVE, values)).take(np.isfinite(values))
        result = run_model(genotypes, indices, trait, "auto")
        exact = run_gemma(options.data / "mice/mice", genotypes, indices, values, directory)
        yield {
            "trait": name,
            "correlation of -log10 p": result["neg_log10_p"].corr(-np.log10(exact["p_wald"])),
            "slope of beta": (result["beta"] * exact["beta"]).sum() / (exact["beta"] ** 2).sum(),
            "ratio of standard errors": (result["standard_error"] / exact["se"]).median(),
        }


def get_cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def run_bolt(genotypes: Genotypes, indices: Integers, phenotypes: pd.DataFrame, directory: Path) -> Floats:
    """Return BOLT-LMM's chi-squares under its mixture prior, calibrated by the cohort's own LD scores."""
    genotypes.samples[["FID", "IID"]].join(phenotypes[["height", "age", "sex"]]).to_csv(
        directory / "y.tsv", sep="\t", index=False
    )
    ids = genotypes.variants["id"]
    ids.drop(indices).to_csv(directory / "rare.txt", index=False, header=False)
    arguments = (
        "--bfile=cohort --exclude=rare.txt --phenoFile=y.tsv --phenoCol=height --covarFile=y.tsv "
        "--qCovarCol=age --qCovarCol=sex --lmmForceNonInf --LDscoresUseChip --numThreads=1 "
        "--verboseStats --statsFile=bolt.tsv"
    )
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    subprocess.run(
        ["bolt", *arguments.split()], cwd=directory, env=environment, check=True, capture_output=True
    )
    table = pd.read_csv(directory / "bolt.tsv", sep="\t", index_col="SNP")
    return table["CHISQ_BOLT_LMM"].reindex(ids.iloc[indices]).to_numpy()


def compute_true_effects(
    genotypes: Genotypes, indices: Integers, trait: TraitData, effects: pd.DataFrame
) -> pd.DataFrame:
    """Return each variant's marginal effect on the genetic value of its chromosome, in the trait's units."""
    effects = effects.query("trait == 'height'").set_index("id").reindex(genotypes.variants["id"])
    per_allele = effects["effect"].fillna(0).to_numpy() * trait.outcome.value.std()
    chromosomes, tables = genotypes.variants["chromosome"].to_numpy(), []
    for name in pd.unique(chromosomes):
        members = np.flatnonzero(chromosomes == name)
        weights = Weights.from_effects(members, per_allele[members], effects["frequency"].to_numpy()[members])
        outcome = Outcome(QUANTITATIVE, compute_scores(genotypes, [weights], 1)[:, 0])
        tables.append(
            run_model(genotypes, np.intersect1d(indices, members), replace(trait, outcome=outcome), "fixed")
        )
    return pd.concat(tables, ignore_index=True)


def compare_with_bolt(options: argparse.Namespace, directory: Path) -> Rows:
    """Compare power in unrelated samples, for 5% causal variants and a heritability of 0.4."""
    simulate_cohort(
        directory,
        people=options.samples,
        variants=options.variants,
        causal_share=0.05,
        heritability=0.4,
        populations=1,
        relatives=0,
        seed=options.seed,
        threads=1,
    )
    genotypes = open_genotypes([directory / "cohort.bed"])
    indices, phenotypes = (
        select_common_variants(genotypes),
        pd.read_csv(directory / "phenotypes.tsv", sep="\t"),
    )
    trait = create_trait(
        Outcome(QUANTITATIVE, phenotypes["height"].to_numpy()), phenotypes[["age", "sex"]].to_numpy(float)
    )
    truth = compute_true_effects(genotypes, indices, trait, pd.read_csv(directory / "effects.tsv", sep="\t"))
    strong_mask = truth["z"].abs() > 25  # Selected without the trait's noise, so there is no winner's curse.
    instrument = truth["beta"][strong_mask]
    baseline = np.nan
    for tool in ("fixed", "mixed", "bolt")[: 2 if options.skip_peer else 3]:
        start, slope = get_cpu_seconds(), np.nan
        if tool == "bolt":
            chi_squares = run_bolt(genotypes, indices, phenotypes, directory)
        else:
            result = run_model(genotypes, indices, trait, tool)
            chi_squares = result["z"].to_numpy() ** 2
            slope = instrument @ result["beta"][strong_mask] / (instrument @ truth["beta"][strong_mask])
        excess = np.nanmean(chi_squares) - 1
        baseline = excess if tool == "fixed" else baseline
        yield {
            "tool": tool,
            "mean chi-square - 1": excess,
            "over fixed": excess / baseline,
            "hits": (chi_squares > 29.72).sum(),
            "effects over true": slope,
            "CPU seconds": get_cpu_seconds() - start,
        }


CHECKS = {
    "mice": check_mice,
    "soybean": check_soybean,
    "sibships": check_sibships,
    "gemma": compare_with_gemma,
    "bolt": compare_with_bolt,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("--data", type=Path, default=os.environ.get("PRSFLOW_TEST_DATA"))
    parser.add_argument("--samples", type=int, default=20_000)
    parser.add_argument("--variants", type=int, default=44_000)
    parser.add_argument("--replicates", type=int, default=5)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--skip-peer", action="store_true", help="do not run BOLT-LMM")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        rows = CHECKS[options.check](options, Path(directory))
        print(pd.DataFrame(rows).to_string(index=False, float_format="{:.4g}".format))


if __name__ == "__main__":
    main()
