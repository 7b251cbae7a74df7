"""Association tests compared with plink2, and clumping compared with PLINK 1.9."""

from functools import cache

import numpy as np
import pandas as pd

from benchmarks.speed.harness import Harness, Timing
from benchmarks.speed.inputs import CHROMOSOME, Cohort, read_tsv, write_dosage_files
from benchmarks.speed.stages import CLUMP_KB, CLUMP_R2, COVARIATES
from benchmarks.speed.tables import Agreement, Comparison, check_tolerance, combine_agreements
from prsflow.io.tables.writing import write_table

# The largest gap in beta, in standard errors; the root mean square may be a tenth of it. With missing calls
# the models differ: plink2 drops the sample, and prsflow imputes the mean.
EXACT_TOLERANCE, APPROXIMATE_TOLERANCE = 0.005, 0.5


def _time_glm(cohort: Cohort, trait: str, *options: object, modifiers: tuple[str, ...] = ()) -> Timing:
    table_path = cohort.discovery_path
    return cohort.harness.time_plink2(
        *options,
        *("--keep", table_path, "--pheno", table_path, "--pheno-name", trait, "--1"),
        *("--covar", table_path, "--covar-name", *COVARIATES, "--covar-variance-standardize"),
        *("--glm", "hide-covar", "cols=+beta,+a1freq", *modifiers),
    )


def _compare_effects(harness: Harness, trait: str, tolerance: float) -> Agreement:
    """Compare beta at every variant that plink2 tested and whose minor allele frequency is at least 1%."""
    model = "linear" if trait == "height" else "logistic.hybrid"
    expected = read_tsv(harness.output_directory / f"peer.{trait}.glm.{model}", index_col="ID").dropna(
        subset="BETA"
    )
    expected = expected[expected["A1_FREQ"].between(0.01, 0.99)]
    actual = read_tsv(harness.output_directory / "prsflow.tsv.gz", index_col="id").reindex(expected.index)
    beta = actual["beta"] * np.where(actual["effect_allele"] == expected["A1"], 1, -1)
    differences = ((beta - expected["BETA"]) / expected["SE"]).to_numpy()
    return combine_agreements(
        check_tolerance("largest gap in beta, in SEs", differences, tolerance),
        check_tolerance("RMS", np.mean(differences**2) ** 0.5, tolerance / 10),
    )


@cache
def compare_linear(harness: Harness, missing_rate: float = 0.01) -> dict[str, Comparison]:
    cohort = Cohort.from_shape(harness, harness.size.main, missing_rate)
    peer_timing = _time_glm(cohort, "height", "--bfile", cohort.prefix)
    prsflow_timing = harness.time_stage("gwas", cohort.bed_path, cohort.discovery_path, "height")
    agreement = _compare_effects(
        harness, "height", APPROXIMATE_TOLERANCE if missing_rate else EXACT_TOLERANCE
    )
    stage = f"Linear GWAS, {cohort.shape}, {missing_rate:.0%} missing"
    return {"all": Comparison(stage, "plink2", peer_timing, prsflow_timing, 5, agreement)}


@cache
def compare_logistic(harness: Harness) -> dict[str, Comparison]:
    """Both rows are checked against the full fit, of which cc-residualize is an approximation."""
    cohort = Cohort.from_shape(harness, harness.size.main)
    files, stage = ("--bfile", cohort.prefix), f"Logistic GWAS, {cohort.shape}"
    prsflow_timing = harness.time_stage("gwas", cohort.bed_path, cohort.discovery_path, "t2d")
    residualized = _time_glm(cohort, "t2d", *files, modifiers=("cc-residualize",))
    overhead = _time_glm(
        cohort,
        "t2d",
        *files,
        "--extract",
        cohort.write_variant_list(cohort.common_counts.variant_indices[:1]),
    )
    factor = 1 / (cohort.genotypes.variants["chromosome"] == CHROMOSOME).mean()
    full = _time_glm(cohort, "t2d", *files, "--chr", CHROMOSOME).scale_time(factor, overhead.seconds)
    agreement = _compare_effects(harness, "t2d", APPROXIMATE_TOLERANCE)
    peer = f"plink2, full fit (chromosome {CHROMOSOME} x {factor:.1f})"
    return {
        "full": Comparison(stage, peer, full, prsflow_timing, 25, agreement),
        "residualized": Comparison(
            stage, "plink2 cc-residualize", residualized, prsflow_timing, 2, agreement
        ),
    }


def compare_dosages(harness: Harness) -> dict[str, Comparison]:
    cohort, files = write_dosage_files(harness)
    comparisons = {}
    for name, (path, options) in files.items():
        peer_timing = _time_glm(cohort, "height", *options)
        prsflow_timing = harness.time_stage("gwas", path, cohort.discovery_path, "height")
        stage = f"Linear GWAS from {name} dosages, {cohort.shape}"
        comparisons[name] = Comparison(
            stage,
            "plink2",
            peer_timing,
            prsflow_timing,
            1,
            _compare_effects(harness, "height", EXACT_TOLERANCE),
        )
    return comparisons


@cache
def compare_clumping(harness: Harness) -> dict[str, Comparison]:
    cohort = Cohort.from_shape(harness, harness.size.clumping)
    table_path = harness.output_directory / "statistics.tsv"
    statistics = cohort.run_gwas(cohort.common_counts.variant_indices)[
        ["variant_index", "beta", "neg_log10_p"]
    ]
    ids = cohort.genotypes.variants["id"].to_numpy()[statistics["variant_index"]]
    write_table(statistics.assign(SNP=ids, P=10 ** -statistics["neg_log10_p"]), table_path)
    peer_timing = harness.time_command(
        *("plink1.9", "--bfile", cohort.prefix, "--threads", harness.threads),
        *("--out", "peer", "--clump", table_path),
        *("--clump-p1", 1, "--clump-p2", 1, "--clump-r2", CLUMP_R2, "--clump-kb", CLUMP_KB),
    )
    prsflow_timing = harness.time_stage("clumping", cohort.bed_path, table_path)
    lead_ids = set(pd.read_csv(harness.output_directory / "peer.clumped", sep=r"\s+")["SNP"])
    discordant_ids = lead_ids ^ set(read_tsv(harness.output_directory / "prsflow.tsv")["id"])
    agreement = check_tolerance(
        f"fraction of {len(lead_ids):,} leads that differ", len(discordant_ids) / len(lead_ids), 0.001
    )
    return {
        "all": Comparison(f"Clumping, {cohort.shape}", "PLINK 1.9", peer_timing, prsflow_timing, 2, agreement)
    }
