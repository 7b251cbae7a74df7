"""Kinship and principal components compared with plink2, on the same variants."""

from functools import cache

import numpy as np
import pandas as pd

from benchmarks.speed.harness import Harness, Timing
from benchmarks.speed.inputs import Cohort, read_tsv
from benchmarks.speed.stages import KINSHIP_CUTOFF, PC_COUNT
from benchmarks.speed.tables import Comparison, check_tolerance, combine_agreements
from prsflow.ancestry.pca import prune_variants
from prsflow.domain.genotypes.blocks import Block

KING_SAMPLE_FRACTION = 0.3


@cache
def compare_kinship(harness: Harness) -> dict[str, Comparison]:
    """plink2's cost is constant per pair, so it is timed on a subset and scaled by the pair count."""
    cohort = Cohort.from_shape(harness, harness.size.structure)
    list_path = cohort.write_variant_list(cohort.common_counts.variant_indices)
    samples = cohort.genotypes.samples
    subset_size = round(KING_SAMPLE_FRACTION * len(samples))

    def time_king(sample_count: int) -> Timing:
        samples[["FID", "IID"]].head(sample_count).to_csv(
            harness.output_directory / "keep", sep="\t", header=False, index=False
        )
        files = ("--bfile", cohort.prefix, "--extract", list_path, "--keep", "keep")
        return harness.time_plink2(*files, "--make-king-table", "--king-table-filter", KINSHIP_CUTOFF)

    factor, overhead = (len(samples) / subset_size) ** 2, time_king(2)
    peer_timing = time_king(subset_size).scale_time(factor, overhead.seconds)
    prsflow_timing = harness.time_stage("kinship", cohort.bed_path, list_path)
    table = read_tsv(harness.output_directory / "peer.kin0")
    get_indices = pd.Index(samples["IID"]).get_indexer
    expected = table["KINSHIP"].set_axis([get_indices(table["IID2"]), get_indices(table["IID1"])])
    actual = (
        read_tsv(harness.output_directory / "prsflow.tsv")
        .query(f"second < {subset_size}")
        .set_index(["first", "second"])["kinship"]
    )
    differences = actual - expected.rename_axis(actual.index.names)
    agreement = check_tolerance(f"the same {len(expected)} pairs, largest gap", differences, 1e-5)
    peer = f"plink2 ({subset_size:,} samples x {factor:.1f})"
    return {"all": Comparison(f"Kinship, {cohort.shape}", peer, peer_timing, prsflow_timing, 20, agreement)}


@cache
def compare_pcs(harness: Harness) -> dict[str, Comparison]:
    """Two populations determine the first PC only. The rest are compared by explained variance."""
    cohort = Cohort.from_shape(harness, harness.size.structure)
    sample_indices = np.arange(cohort.shape.sample_count)
    variant_indices = prune_variants(
        cohort.genotypes, cohort.common_counts, sample_indices, seed=harness.seed, threads=harness.threads
    )
    files = ("--bfile", cohort.prefix, "--extract", cohort.write_variant_list(variant_indices))
    peer_timing = harness.time_plink2(*files, "--pca", PC_COUNT, "approx", blas_threads=harness.threads)
    prsflow_timing = harness.time_stage("pcs", cohort.bed_path, files[-1])
    expected = read_tsv(harness.output_directory / "peer.eigenvec").filter(like="PC").to_numpy()
    actual = read_tsv(harness.output_directory / "prsflow.tsv").to_numpy()
    peer_variance = _compute_explained_variance(cohort, variant_indices, expected)
    shortfall = 1 - _compute_explained_variance(cohort, variant_indices, actual) / peer_variance
    agreement = combine_agreements(
        check_tolerance("1 - r2 of PC1", 1 - np.corrcoef(actual[:, 0], expected[:, 0])[0, 1] ** 2, 1e-4),
        check_tolerance("shortfall in variance explained", np.maximum(shortfall, 0), 0.01),
    )
    stage = f"{PC_COUNT} PCs, {cohort.shape} pruned to {len(variant_indices):,}"
    return {"all": Comparison(stage, "plink2 approx", peer_timing, prsflow_timing, 5, agreement)}


def _compute_explained_variance(cohort: Cohort, variant_indices: np.ndarray, components: np.ndarray) -> float:
    """Return the sum of squares of the standardised genotypes within the span of the components."""
    basis = np.linalg.qr(components - components.mean(axis=0))[0].astype(np.float32)

    def sum_squares(block: Block, _: slice) -> float:
        mean = block.compute_moments().mean
        return np.sum((block.to_dense(mean) @ basis) ** 2 / (mean * (1 - mean / 2))[:, None])

    return sum(cohort.genotypes.map_blocks(sum_squares, variant_indices, cohort.harness.threads))
