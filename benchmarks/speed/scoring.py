"""`prsflow score` compared with gnomon and plink2, and its VCF parser with cyvcf2 and plink2."""

import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pysam

from benchmarks.speed.harness import SCRIPT_DIRECTORY, Harness, Timing
from benchmarks.speed.inputs import Cohort, load_into_page_cache, read_tsv, write_dosage_files, write_vcf_file
from benchmarks.speed.tables import Agreement, Comparison, check_tolerance
from prsflow.io.tables.writing import write_table

GNOMON_TARGETS = {1: 2, 16: 4}
CHECKED_SAMPLE_COUNT = 200
CYVCF2_TARGET = 2
MAX_INDEXED_VARIANTS, BYTES_PER_INDEXED_VARIANT = 100, 2**18


def time_prsflow_scores(cohort: Cohort, genotypes: Path, score_count: int) -> tuple[Timing, pd.DataFrame]:
    """Every score has a weight for every variant."""
    return _time_score_command(cohort.harness, cohort.write_scoring_files(score_count), genotypes)


def _time_score_command(harness: Harness, files: list[Path], genotypes: Path) -> tuple[Timing, pd.DataFrame]:
    timing = harness.time_prsflow("score", *files, "--genotypes", genotypes, "--output", "prsflow.tsv")
    return timing, read_tsv(harness.output_directory / "prsflow.tsv", index_col="IID")


def time_plink2_scores(cohort: Cohort, effects: pd.DataFrame, *files: object) -> tuple[Timing, pd.DataFrame]:
    """`effects` has a column for each score, and is indexed by variant index."""
    harness = cohort.harness
    write_table(
        cohort.genotypes.variants[["id", "effect_allele"]].join(effects, how="right"),
        harness.output_directory / "w",
    )
    columns = ("--score-col-nums", f"3-{2 + effects.shape[1]}" if effects.shape[1] > 1 else 3)
    timing = harness.time_plink2(*files, "--score", "w", "header-read", "cols=scoresums", *columns)
    table = read_tsv(harness.output_directory / "peer.sscore", index_col="#IID")
    return timing, table.rename(columns=lambda name: name.removesuffix("_SUM"))


def _time_gnomon_scores(cohort: Cohort, effects: pd.DataFrame) -> tuple[Timing, pd.DataFrame]:
    """gnomon averages over the called variants, so the check converts some samples' averages to sums."""
    harness, variants = cohort.harness, cohort.genotypes.variants
    weights = cohort.directory / f"gnomon{effects.shape[1]}.tsv"
    output = cohort.directory / f"cohort_{weights.stem}.sscore"
    if not weights.exists():
        table = variants[["effect_allele", "other_allele"]].join(effects)
        table.insert(0, "variant_id", variants["chromosome"] + ":" + variants["position"].astype(str))
        write_table(table, weights)
    program = "import sys, gnomon; gnomon.score(*sys.argv[1:])"
    timing = harness.time_command(
        harness.peers_directory / "viprs/bin/python",
        "-c",
        program,
        weights,
        cohort.prefix,
        stale_paths=[output],
    )
    averages = read_tsv(output, index_col="#IID", nrows=CHECKED_SAMPLE_COUNT)[effects.columns + "_AVG"]
    missing_mask, mean = _find_missing_calls(cohort)
    sums = (
        averages.mul((~missing_mask).sum(axis=0), axis=0)
        + missing_mask.T @ effects.mul(mean, axis=0).to_numpy()
    )
    return timing, sums.set_axis(effects.columns, axis=1)


def _find_missing_calls(cohort: Cohort) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of missing calls in the checked samples, and each variant's mean."""
    block_results = cohort.genotypes.map_blocks(
        lambda block, _: (
            np.isnan(block.select_samples(np.arange(CHECKED_SAMPLE_COUNT)).to_dense()),
            block.compute_moments().mean,
        ),
        np.arange(cohort.shape.variant_count),
        cohort.harness.threads,
    )
    missing_mask, mean = map(np.concatenate, zip(*block_results, strict=True))
    return missing_mask, mean


def _compare_scores(actual: pd.DataFrame, expected: pd.DataFrame) -> Agreement:
    return check_tolerance(
        "largest gap, in SDs", (actual.reindex(expected.index) - expected) / expected.std(), 0.001
    )


@cache
def compare_calls(harness: Harness) -> dict[tuple[int, str], Comparison]:
    cohort, comparisons = Cohort.from_shape(harness, harness.size.main), {}
    for score_count, target in GNOMON_TARGETS.items():
        stage, effects = f"Scoring, {score_count} at once, {cohort.shape}", cohort.draw_effects(score_count)
        prsflow_timing, scores = time_prsflow_scores(cohort, cohort.bed_path, score_count)
        peer_timing, sums = _time_gnomon_scores(cohort, effects)
        comparisons[score_count, "gnomon"] = Comparison(
            stage, "gnomon", peer_timing, prsflow_timing, target, _compare_scores(scores, sums)
        )
        peer_timing, sums = time_plink2_scores(cohort, effects, "--bfile", cohort.prefix)
        comparisons[score_count, "plink2"] = Comparison(
            stage, "plink2", peer_timing, prsflow_timing, None, _compare_scores(scores, sums)
        )
    return comparisons


def compare_dosages(harness: Harness) -> dict[str, Comparison]:
    cohort, files = write_dosage_files(harness)
    comparisons = {}
    for name, (path, options) in files.items():
        prsflow_timing, scores = time_prsflow_scores(cohort, path, 1)
        peer_timing, sums = time_plink2_scores(cohort, cohort.draw_effects(1), *options)
        stage = f"Scoring from {name} dosages, {cohort.shape}"
        comparisons[name] = Comparison(
            stage, "plink2", peer_timing, prsflow_timing, 1, _compare_scores(scores, sums)
        )
    return comparisons


def compare_vcf(harness: Harness) -> dict[str, Comparison]:
    """Time whole commands, the parser alone, and a small score through an index, for GT and for DS."""
    cohort, files = write_dosage_files(harness)
    calls_path, dosage_path = write_vcf_file(cohort), _write_dosage_vcf(cohort, *files["pgen"][1])
    comparisons = {}
    for field, path, modifiers in (("GT", calls_path, ()), ("DS", dosage_path, ("dosage=DS",))):
        options = ("--vcf", path, *modifiers)
        prsflow_timing, scores = time_prsflow_scores(cohort, path, 1)
        peer_timing, sums = time_plink2_scores(cohort, cohort.draw_effects(1), *options)
        stage = f"Scoring from VCF {field}, {cohort.shape}"
        comparisons[field] = Comparison(
            stage, "plink2", peer_timing, prsflow_timing, 1, _compare_scores(scores, sums)
        )
        rows = _compare_parsers(cohort, path, field, options) + _compare_indexed(cohort, path, field, options)
        comparisons |= {f"{row.stage}, {row.peer}": row for row in rows}
    return comparisons


def _write_dosage_vcf(cohort: Cohort, *options: object) -> Path:
    path = cohort.directory / "imputed.vcf.gz"
    if not path.exists():
        cohort.harness.time_plink2(*options, "--export", "vcf", "bgz", "vcf-dosage=DS-force", "id-paste=iid")
        (cohort.harness.output_directory / "peer.vcf.gz").rename(path)
    load_into_page_cache(path)
    return path


def _time_reader(harness: Harness, name: str, *arguments: object) -> tuple[Timing, np.ndarray]:
    script = SCRIPT_DIRECTORY / "vcf_readers.py"
    timing = harness.time_command(sys.executable, "-P", script, name, harness.threads, *arguments)
    return timing, np.load(harness.output_directory / "sums.npy")


def _compare_parsers(cohort: Cohort, path: Path, field: str, options: tuple[object, ...]) -> list[Comparison]:
    """Each tool reads every genotype, and sums each variant's ALT alleles."""
    harness = cohort.harness
    prsflow_timing, sums = _time_reader(harness, "prsflow", path)
    plink2_timing = harness.time_plink2(*options, "--freq", "counts")
    peers = {
        "plink2": (plink2_timing, read_tsv(harness.output_directory / "peer.acount")["ALT_CTS"], None),
        "cyvcf2": (*_time_reader(harness, "cyvcf2", path, field), CYVCF2_TARGET),
    }
    return [
        Comparison(
            f"Parsing VCF {field}, {cohort.shape}",
            peer,
            timing,
            prsflow_timing,
            target,
            check_tolerance(
                "largest gap in mean dosage", (sums - expected) / cohort.shape.sample_count, 1e-4
            ),
        )
        for peer, (timing, expected, target) in peers.items()
    ]


def _compare_indexed(cohort: Cohort, path: Path, field: str, options: tuple[object, ...]) -> list[Comparison]:
    """The score is small enough for prsflow to use the index. plink2 cannot use one."""
    harness, indexed_path = cohort.harness, path.with_name(f"indexed.{path.name}")
    if not indexed_path.exists():
        indexed_path.hardlink_to(path)
        pysam.tabix_index(str(indexed_path), preset="vcf", force=True)
    count = int(np.clip(path.stat().st_size // BYTES_PER_INDEXED_VARIANT, 1, MAX_INDEXED_VARIANTS))
    variant_indices = np.linspace(0, cohort.shape.variant_count, count, endpoint=False, dtype=int)
    weights = harness.output_directory / "s0.txt"
    write_table(read_tsv(cohort.write_scoring_files(1)[0]).iloc[variant_indices], weights)
    prsflow_timing, scores = _time_score_command(harness, [weights], indexed_path)
    cyvcf2_timing, sums = _time_reader(harness, "cyvcf2-indexed", indexed_path, field, weights)
    peers = {
        "prsflow without the index": _time_score_command(harness, [weights], path),
        "plink2": time_plink2_scores(cohort, cohort.draw_effects(1).iloc[variant_indices], *options),
        "cyvcf2": (cyvcf2_timing, pd.DataFrame({"s0": sums}, index=scores.index)),
    }
    stage = f"Scoring {count} variants from indexed VCF {field}, {cohort.shape}"
    return [
        Comparison(stage, peer, timing, prsflow_timing, None, _compare_scores(scores, expected))
        for peer, (timing, expected) in peers.items()
    ]
