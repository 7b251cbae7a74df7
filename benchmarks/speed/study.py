"""The default study of three traits: compared with a chain of peer tools, and per rule at two sizes."""

import math
import re
import time
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks import accuracy
from benchmarks.accuracy_peers import Viprs, write_ld_genotypes
from benchmarks.speed import bootstrap, gwas, scoring, structure
from benchmarks.speed.harness import Harness, Shape, Timing, remove_path
from benchmarks.speed.inputs import CHROMOSOME, DISCOVERY_FRACTION, Cohort, read_tsv
from benchmarks.speed.stages import TRAITS
from benchmarks.speed.tables import Agreement, Comparison, check_tolerance, print_header, print_row
from prsflow.domain.traits import DISCOVERY, TARGET

SCORES_PER_TRAIT = 2  # The chain makes a clumped and a Bayesian score, but no ensemble.
MAX_GROWTH, MAX_MEGABYTES = 12, 4_096
JOB_LINE = re.compile(r"(\w+) took ([\d.]+) s on \d+ threads, and (\d+) MB of the (\d+) MB declared")


class ChainStep(NamedTuple):
    label: str
    seconds: float
    megabytes: float = math.nan


def write_config(cohort: Cohort, name: str, **settings: object) -> Path:
    """Write the config of a study whose results go to out/`name`."""
    study = {"genotypes": str(cohort.bed_path), "samples": str(cohort.directory / "phenotypes.tsv")}
    return cohort.harness.write_config(
        name, study | {"covariates": ["age", "sex"], "traits": TRAITS} | settings
    )


def time_study(harness: Harness, config_path: Path, *targets: str) -> tuple[Timing, Path]:
    """Return the timing and the results directory, to which `targets` are relative."""
    directory = config_path.with_suffix("")
    arguments = [f"{directory.name}/{target}" for target in targets]
    timing = harness.time_prsflow("run", config_path, *arguments, stale_paths=[directory])
    return include_job_memory(timing, directory), directory


def include_job_memory(timing: Timing, results_directory: Path) -> Timing:
    """Jobs are forks that nothing waits for, so only their logs have their peak memory."""
    return timing._replace(megabytes=max(timing.megabytes, _read_job_logs(results_directory)["peak"].max()))


def run_study(cohort: Cohort, name: str, **settings: object) -> Timing:
    return time_study(cohort.harness, write_config(cohort, name, **settings))[0]


@cache
def _run_default_study(harness: Harness, shape: Shape) -> tuple[Timing, Path]:
    return time_study(harness, write_config(Cohort.from_shape(harness, shape), f"study{shape.sample_count}"))


def compare_study(harness: Harness) -> dict[str, Comparison]:
    """Kinship dominates the chain, so the second row omits it for the peers, though not for prsflow."""
    cohort, chain = Cohort.from_shape(harness, harness.size.main), _time_peer_chain(harness)
    prsflow_timing, results_directory = _run_default_study(harness, cohort.shape)
    agreement, comparisons = _compare_accuracy(cohort, results_directory), {}
    for peer, steps in {"The chain below": chain, "The chain without kinship": chain[1:]}.items():
        peer_timing = Timing(
            sum(step.seconds for step in steps), np.nanmax([step.megabytes for step in steps])
        )
        target = 5 if steps is chain else None
        comparisons[peer] = Comparison(
            f"Whole study, {cohort.shape}", peer, peer_timing, prsflow_timing, target, agreement
        )
    return comparisons


def print_chain_table(harness: Harness) -> None:
    print_header("The peers' chain, from the times above unless it says run", "Seconds")
    for step in _time_peer_chain(harness):
        print_row(step.label, f"{step.seconds:.1f}")


@cache
def _time_peer_chain(harness: Harness) -> list[ChainStep]:
    """A peer's time is not scaled up where the smaller cohort's samples or variants would suffice."""
    cohort, size, trait_count = Cohort.from_shape(harness, harness.size.main), harness.size, len(TRAITS)

    def scale_step(label: str, row: Comparison, factor: float = 1) -> ChainStep:
        return ChainStep(
            f"{label}: x {factor:.3g}", row.peer_timing.seconds * factor, row.peer_timing.megabytes
        )

    filters = ("--maf", 0.01, "--geno", 0.05, "--mind", 0.1, "--write-snplist")
    scorers = [scoring.compare_calls(harness)[16, peer] for peer in ("gnomon", "plink2")]
    target_count = (1 - DISCOVERY_FRACTION) * size.main.sample_count
    resampling = SCORES_PER_TRAIT * target_count / size.bootstrap_sample_count / harness.threads
    return [
        scale_step(
            "Kinship, scaled by pairs but not variants",
            structure.compare_kinship(harness)["all"],
            (size.main.sample_count / size.structure.sample_count) ** 2,
        ),
        ChainStep("Quality control by plink2: run", *harness.time_plink2("--bfile", cohort.prefix, *filters)),
        scale_step("PCs, without pruning or projecting", structure.compare_pcs(harness)["all"]),
        scale_step("Linear GWAS", gwas.compare_linear(harness)["all"]),
        scale_step(
            "cc-residualize, which also substitutes for Cox",
            gwas.compare_logistic(harness)["residualized"],
            2,
        ),
        scale_step("Clumping at one r2", gwas.compare_clumping(harness)["all"], trait_count),
        _time_bayesian_step(cohort),
        scale_step("16 scores by the faster peer", min(scorers, key=lambda row: row.peer_timing.seconds)),
        *(
            scale_step(
                f"Bootstrap of {trait}: {SCORES_PER_TRAIT} scores, the target, all cores", row, resampling
            )
            for trait, row in bootstrap.compare_bootstrap(harness).items()
        ),
    ]


def _time_bayesian_step(cohort: Cohort) -> ChainStep:
    """Time LD once and a fit per trait. Both are linear in variants, so one chromosome is scaled up.

    VIPRS is the faster peer, and LDpred2-auto diverges on the LD of two populations.
    """
    harness, directory = cohort.harness, cohort.harness.output_directory / "bayesian"
    on_chromosome = (
        cohort.genotypes.variants["chromosome"].take(cohort.common_counts.variant_indices) == CHROMOSOME
    )
    variant_indices, factor = cohort.common_counts.variant_indices[on_chromosome], 1 / on_chromosome.mean()
    remove_path(directory)
    directory.mkdir()
    in_discovery = np.arange(cohort.shape.sample_count) < int(DISCOVERY_FRACTION * cohort.shape.sample_count)
    sets = np.where(in_discovery, DISCOVERY, TARGET)
    subset = accuracy.SplitCohort(directory, cohort.genotypes, variant_indices, sets, harness.threads)
    write_ld_genotypes(directory, cohort.genotypes.select_samples(subset.training_indices), variant_indices)
    statistics = subset.write_statistics(cohort.run_gwas(variant_indices))
    peer = Viprs(harness.peers_directory, directory, harness.threads)
    imports = "from magenpy import GWADataLoader; import viprs"
    overhead_seconds = harness.time_command(
        harness.peers_directory / "viprs/bin/python", "-c", imports
    ).seconds
    ld = _time_call(peer.compute_ld).scale_time(factor, overhead_seconds).seconds
    fit = _time_call(peer.fit_effects, statistics).scale_time(factor, overhead_seconds).seconds
    label = f"LD and {len(TRAITS)} fits by {peer.name}: chromosome {CHROMOSOME} run, x {factor:.1f}"
    return ChainStep(label, ld + len(TRAITS) * fit)


def _time_call(function: Callable[..., object], *arguments: object) -> Timing:
    start_time = time.perf_counter()
    function(*arguments)
    return Timing(time.perf_counter() - start_time, math.nan)


def _compare_accuracy(cohort: Cohort, results_directory: Path) -> Agreement:
    """Compare the reported R2 of height with least squares on plink2's scores of the exported weights."""
    weights = read_tsv(results_directory / "weights/height.ensemble.txt.gz", comment="#", index_col="rsID")
    variants = cohort.genotypes.variants.join(weights, on="id", how="inner", rsuffix="_weighted")
    sign = np.where(variants["effect_allele"] == variants["effect_allele_weighted"], 1, -1)
    effects = (sign * variants["effect_weight"]).to_frame("score")
    _, scores = scoring.time_plink2_scores(cohort, effects, "--bfile", cohort.prefix)
    samples = read_tsv(results_directory / "individuals/samples.tsv", index_col="IID").query(
        f"set == '{TARGET}'"
    )
    samples = samples.join([scores, read_tsv(cohort.directory / "phenotypes.tsv", index_col="IID")])

    def compute_r2(columns: str) -> float:
        design = samples.filter(regex=rf"^(age|sex|PC\d+{columns})$").assign(intercept=1)
        height = samples["height"]
        return 1 - np.linalg.lstsq(design, height)[1][0] / height.var(ddof=0) / len(height)

    metrics = read_tsv(results_directory / "tables/metrics.tsv").set_index(
        ["trait", "score", "group", "metric", "model"]
    )
    reported = metrics["estimate"].sort_index()["height", "ensemble", "all", "r2", "incremental"]
    return check_tolerance(
        "difference from the R2 of plink2's scores", reported - (compute_r2("|score") - compute_r2("")), 0.001
    )


def print_scaling_table(harness: Harness) -> None:
    print_rule_table({shape: _run_default_study(harness, shape) for shape in harness.size.growth})


def print_rule_table(runs: Mapping[Shape, tuple[Timing, Path]]) -> None:
    """Seconds are summed over a rule's jobs. Memory is that of its job with the highest peak.

    Growth is the ratio of the last run's seconds to the first's.
    """
    timings, directories = zip(*runs.values(), strict=True)
    costs = [_read_job_logs(directory) for directory in directories]
    columns = [
        f"{shape}: {measure}" for shape in runs for measure in ("seconds (jobs)", "peak / declared MB")
    ]
    print_header("Rule", *columns, "Growth", "Misses")
    for rule, _ in costs[-1].groupby("rule"):
        rule_jobs = [jobs[jobs["rule"] == rule] for jobs in costs]
        growth = rule_jobs[-1]["seconds"].sum() / max(rule_jobs[0]["seconds"].sum(), 0.01)
        cells = [cell for jobs in rule_jobs for cell in _format_cost_cells(jobs)]
        print_row(rule, *cells, f"{growth:.1f}x", _format_misses(pd.concat(rule_jobs), growth))
    cells = [cell for timing in timings for cell in (f"{timing.seconds:.1f}", f"{timing.megabytes:,.0f}")]
    print_row("Whole study, wall time", *cells, f"{timings[-1].seconds / timings[0].seconds:.1f}x", "")


def _read_job_logs(results_directory: Path) -> pd.DataFrame:
    lines = []
    for log_path in results_directory.glob("logs/*.log"):
        if not (match := JOB_LINE.match(log_path.read_text())):
            raise ValueError(f"{log_path} does not begin with the job's time and memory.")
        lines.append(match.groups())
    types = {"rule": str, "seconds": float, "peak": int, "declared": int}
    return pd.DataFrame(lines, columns=list(types)).astype(types)


def _format_cost_cells(jobs: pd.DataFrame) -> tuple[str, str]:
    largest = jobs.loc[jobs["peak"].idxmax()]
    return f"{jobs['seconds'].sum():.1f} ({len(jobs)})", f"{largest['peak']:,} / {largest['declared']:,}"


def _format_misses(jobs: pd.DataFrame, growth: float) -> str:
    peak, declared = jobs["peak"], jobs["declared"]
    misses = {
        f"grows over {MAX_GROWTH}x": growth > MAX_GROWTH,
        f"needs over {MAX_MEGABYTES:,} MB": peak.max() > MAX_MEGABYTES,
        "declares too little": (declared <= peak).any(),
        "declares over 3x its peak": ((declared > 3 * peak) & (declared >= 1_024)).any(),
    }
    return "; ".join(text for text, missed in misses.items() if missed)
