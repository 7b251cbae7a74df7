"""The bootstrap compared with R, both on one core. prsflow computes all metrics, and R one."""

from functools import cache

from benchmarks.speed.harness import SCRIPT_DIRECTORY, Harness
from benchmarks.speed.inputs import read_tsv, write_scored_samples
from benchmarks.speed.stages import REPLICATE_COUNT, TRAITS
from benchmarks.speed.tables import Comparison, check_tolerance

PEER_REPLICATE_COUNT = 8
CASES = {"height": ("lm", "r2", 30), "t2d": ("glm and pROC", "auc", 30), "cad": ("coxph", "c_index", 15)}


@cache
def compare_bootstrap(harness: Harness) -> dict[str, Comparison]:
    sample_count = harness.size.bootstrap_sample_count
    table_path, comparisons = write_scored_samples(harness, sample_count), {}
    for trait, (functions, metric, target) in CASES.items():
        r_timing = harness.time_command(
            "Rscript",
            SCRIPT_DIRECTORY / "bootstrap.R",
            table_path,
            trait,
            PEER_REPLICATE_COUNT,
            OPENBLAS_NUM_THREADS="1",
        )
        peer = read_tsv(harness.output_directory / "peer.tsv").iloc[0]
        peer_timing = r_timing.scale_time(
            REPLICATE_COUNT / PEER_REPLICATE_COUNT, r_timing.seconds - peer["seconds"]
        )
        prsflow_timing = harness.time_stage("bootstrap", table_path, trait)
        metric_row = read_tsv(harness.output_directory / "prsflow.tsv").query(
            f"metric == '{metric}' and model == 'incremental'"
        )
        comparisons[trait] = Comparison(
            f"{REPLICATE_COUNT:,} replicates, {TRAITS[trait]['type']}, {sample_count:,} samples, one core",
            f"R {functions} ({PEER_REPLICATE_COUNT} replicates, scaled)",
            peer_timing,
            prsflow_timing,
            target,
            check_tolerance(f"gap in incremental {metric}", metric_row["estimate"] - peer["estimate"], 1e-5),
        )
    return comparisons
