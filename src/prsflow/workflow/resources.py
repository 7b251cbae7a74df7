"""Shards, threads, memory and run time for each rule, estimated from file sizes alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from prsflow.config.study import Study
from prsflow.io.genotypes.paths import get_format, get_sidecar_paths, requires_transcoding

MAX_THREADS = 16
_BASE_MEGABYTES = 700  # A job's imports, and the two Snakemake processes around it on a cluster.
_MAX_SHARDS = 200
_MAX_LD_SHARDS = 23  # An LD shard takes whole chromosomes.
_GENOTYPES_PER_SHARD = 2e10
_GENOTYPES_PER_THREAD = 2.5e8
_BYTES_PER_VARIANT_LINE = 26
_BYTES_PER_SAMPLE_LINE = 40
_GENOTYPES_PER_COMPRESSED_BYTE = 8
_COMPRESSION_RATIO = 4
_DISK_BYTES_PER_SECOND = 5e7
_MAX_GROUPED_SECONDS = 1_800  # Summed over a rule's jobs.
# Start-up and compilation. A group requests the sum over its consecutive steps.
_BASE_MINUTES, _GROUPED_BASE_MINUTES = 15, 5
# Each rule follows those that it depends on, so no path leaves a run of consecutive rules and returns to it.
RULE_ORDER = (
    *("decode_genotypes", "match_statistics", "match_weights", "count_genotypes", "find_structure"),
    *("split_cohort", "fit_null_model", "run_gwas", "compute_ld", "compute_gwas_ld", "learn_weights"),
    *("apply_models", "score_people", "gather_scores", "write_gwas", "write_weights", "bootstrap"),
    *("evaluate_scores", "describe_risk", "detect_overlap", "audit_pitfalls", "checksum_genotypes"),
    *("write_model", "write_tables", "write_report"),
)


class _Cost(NamedTuple):
    """A job's cost beyond its start-up. More threads shorten `core_seconds`, but not `serial_seconds`."""

    threads: float
    bytes: float
    core_seconds: float
    serial_seconds: float = 0

    def compute_seconds(self, threads: int) -> float:
        return self.core_seconds / threads + self.serial_seconds


@dataclass(frozen=True)
class ResourceEstimates:
    """Approximate sizes. They set only resources and the order in which partial scores are summed."""

    study: Study
    sample_count: float
    variant_count: float
    external_bytes: int
    scoring_file_bytes: tuple[int, ...]
    file_bytes: tuple[int, ...]

    @classmethod
    def from_study(cls, study: Study, genotype_paths: Sequence[Path]) -> ResourceEstimates:
        sample_count = max(
            _estimate_sample_count(genotype_paths, [Path(path) for path in study.samples]), 100
        )
        external_paths = [Path(gwas.sumstats.path) for gwas in study.external_gwas.values()]
        scoring_paths = [study.scores[name].weights for _, name in study.pairs]
        return cls(
            study=study,
            sample_count=sample_count,
            variant_count=sum(_estimate_variant_count(path, sample_count) for path in genotype_paths),
            external_bytes=max(map(_estimate_text_bytes, external_paths), default=0),
            scoring_file_bytes=tuple(_estimate_text_bytes(Path(path)) for path in scoring_paths if path),
            file_bytes=tuple(path.stat().st_size for path in genotype_paths),
        )

    @property
    def genotype_count(self) -> float:
        return self.sample_count * self.variant_count

    @property
    def scoring_shard_count(self) -> int:
        return min(max(math.ceil(self.genotype_count / _GENOTYPES_PER_SHARD), 1), _MAX_SHARDS)

    @property
    def shard_count(self) -> int:
        return self.study.shards or self.scoring_shard_count

    @property
    def ld_shard_count(self) -> int:
        return min(self.shard_count, _MAX_LD_SHARDS)

    def get_threads(self, rule: str) -> int:
        return min(max(math.ceil(self._estimate_cost(rule, 1).threads), 1), MAX_THREADS)

    def get_memory(self, rule: str) -> Callable[..., int]:
        """Return the rule's `mem_mb`, which doubles on each retry."""

        def estimate_megabytes(_wildcards: Any, threads: int, attempt: int) -> int:
            megabytes = _BASE_MEGABYTES + self._estimate_cost(rule, threads).bytes / 1e6
            return math.ceil(megabytes) * 2 ** (attempt - 1)

        return estimate_megabytes

    def get_runtime(self, rule: str) -> Callable[..., int]:
        """Return the rule's `runtime`: several times what a slow core takes, doubled on each retry."""

        def estimate_minutes(_wildcards: Any, threads: int, attempt: int) -> int:
            base_minutes = _GROUPED_BASE_MINUTES if self.get_group(rule) else _BASE_MINUTES
            seconds = self._estimate_cost(rule, threads).compute_seconds(threads)
            return math.ceil(base_minutes + seconds / 60) * 2 ** (attempt - 1)

        return estimate_minutes

    def get_group(self, rule: str) -> str | None:
        """Return the rule's `group`, whose connected jobs are one cluster job, or None for separate jobs."""
        return self._groups.get(rule)

    @cached_property
    def _groups(self) -> dict[str, str]:
        """Each run of consecutive cheap rules in `RULE_ORDER` is a group."""
        groups: dict[str, str] = {}
        index = 1
        for is_cheap, rules in groupby(RULE_ORDER, self._is_cheap):
            if is_cheap:
                groups |= dict.fromkeys(rules, f"steps{index}")
                index += 1
        return groups

    def _is_cheap(self, rule: str) -> bool:
        """Return True if the rule is not sharded, and is short enough to repeat when its group fails."""
        study, threads = self.study, self.get_threads(rule)
        shard_counts = {
            **dict.fromkeys(
                ("count_genotypes", "run_gwas", "compute_ld", "compute_gwas_ld"), self.shard_count
            ),
            "score_people": self.scoring_shard_count,
            "bootstrap": study.bootstrap.jobs,
        }
        job_counts = {
            **dict.fromkeys(("learn_weights", "write_gwas"), len(study.traits) or 1),
            "decode_genotypes": len(self.file_bytes),
            "match_statistics": len(study.external_gwas),
        }
        seconds = job_counts.get(rule, 1) * self._estimate_cost(rule, threads).compute_seconds(threads)
        return shard_counts.get(rule, 1) == 1 and seconds <= _MAX_GROUPED_SECONDS

    def _estimate_cost(self, rule: str, threads: int) -> _Cost:
        """The memory factors are fitted to the peaks that `make benchmark` tabulates."""
        study, samples, variants = self.study, self.sample_count, self.variant_count
        traits, scores, fits = max(len(study.traits), 1), len(study.pairs), (study.split.folds or 0) + 1
        gwas_count = len(study.external_gwas)
        design_bytes = (
            8 * samples * (study.pc_count + len(study.covariates) + 20 * len(study.categorical) + 2)
        )
        name_bytes = 200 * variants + 300 * samples
        read_bytes = name_bytes + (threads + 1) * min(512 * samples, 1e8)
        table_bytes = 300 * samples + design_bytes * traits
        evaluation_bytes = (traits + 4) * design_bytes + threads * max(5e7, 400 * samples)
        fitted_variants = min(variants, 1.5e6)
        weight_count = (scores - len(self.scoring_file_bytes)) * fits * fitted_variants
        weight_count += sum(min(size / _BYTES_PER_VARIANT_LINE, variants) for size in self.scoring_file_bytes)
        score_bytes = 8 * (threads + 3) * samples * scores * fits
        weight_bytes = 60 * weight_count

        # A small study's jobs are mostly start-up, and are fastest side by side on one thread each.
        scan_threads = self.genotype_count / _GENOTYPES_PER_THREAD
        write_threads = max(variants, samples) / 500_000
        pass_seconds = self.genotype_count / 2e8
        table_seconds = scores * (variants + samples) / 1e4
        resampled_count = samples * scores * study.bootstrap.replicates / study.bootstrap.jobs
        # One thread reads each file, and inflates a BCF twice.
        read_seconds = max(self.file_bytes, default=0) / _DISK_BYTES_PER_SECOND
        largest_fraction = max(self.file_bytes, default=0) / max(sum(self.file_bytes), 1)
        decode_seconds = self.genotype_count * largest_fraction / 1e7

        model_cost = _Cost(
            scan_threads,
            read_bytes + table_bytes + score_bytes + weight_bytes + 500 * variants,
            (1 + scores * fits) * pass_seconds,
        )
        writing = _Cost(write_threads, name_bytes + 300 * variants, table_seconds)
        evaluation = _Cost(samples * scores / 200_000, evaluation_bytes, resampled_count / 5e5)
        return {
            "simulate_demo": _Cost(2, read_bytes, 0),
            "decode_genotypes": _Cost(
                max(scan_threads, 2), read_bytes, decode_seconds, read_seconds + decode_seconds
            ),
            "checksum_genotypes": _Cost(
                min(scan_threads, len(self.file_bytes)),
                read_bytes,
                sum(self.file_bytes) / _DISK_BYTES_PER_SECOND,
                read_seconds,
            ),
            "match_statistics": _Cost(scan_threads, read_bytes + 3 * self.external_bytes, table_seconds),
            "match_weights": _Cost(
                scan_threads,
                read_bytes + 3 * max(self.scoring_file_bytes, default=0) + weight_bytes,
                table_seconds,
            ),
            "count_genotypes": _Cost(scan_threads, read_bytes, 10 * pass_seconds / self.shard_count),
            "find_structure": _Cost(scan_threads, 2 * read_bytes + 4_000 * samples, 100 + samples**2 / 2e6),
            "split_cohort": _Cost(1, table_bytes, table_seconds),
            "fit_null_model": _Cost(
                scan_threads,
                read_bytes
                + traits * fits * (4 * design_bytes + 1_000 * samples)
                + 4_000 * samples * (threads + 4)
                + 2_000 * min(variants, 3e5)
                + 12 * min(samples, 16_384) ** 2,  # A dense relationship matrix.
                traits * fits * 400 * pass_seconds * min(1, 3e5 / max(variants, 1)),
            ),
            "run_gwas": _Cost(
                scan_threads,
                read_bytes
                + traits * fits * (4 * design_bytes + 2_000 * samples + 200 * variants / self.shard_count),
                traits * fits * pass_seconds / self.shard_count,
            ),
            "write_gwas": writing,
            "compute_gwas_ld": _Cost(
                scan_threads,
                2 * read_bytes + 1_000 * fitted_variants + 64 * variants * gwas_count,
                gwas_count * (pass_seconds / self.ld_shard_count + variants / 500),
            ),
            "compute_ld": _Cost(
                scan_threads,
                read_bytes + 1_000 * fitted_variants,
                pass_seconds / self.ld_shard_count + variants / 500,
            ),
            "learn_weights": _Cost(
                scan_threads,
                read_bytes
                + 4 * design_bytes
                + max(2_000, 1_200 * gwas_count) * fitted_variants
                + 300 * variants,
                fits * (10 * pass_seconds + variants / 200),
            ),
            "write_weights": writing,
            "write_model": model_cost,
            "apply_models": model_cost,
            "score_people": _Cost(
                scan_threads,
                read_bytes + score_bytes + weight_bytes / self.scoring_shard_count,
                scores * fits * pass_seconds / self.scoring_shard_count / 4,
            ),
            "gather_scores": _Cost(
                write_threads,
                table_bytes + bool(study.reference) * (read_bytes + score_bytes + weight_bytes),
                table_seconds,
            ),
            "audit_pitfalls": _Cost(
                scan_threads, read_bytes + 2 * design_bytes * traits, traits * pass_seconds
            ),
            "detect_overlap": _Cost(
                scan_threads,
                read_bytes + 2_000 * samples * threads + 2 * design_bytes + 64 * gwas_count * variants,
                traits * gwas_count * min(variants, 250_000) * (samples / 5e7 + 2e-4),
            ),
            "bootstrap": evaluation._replace(threads=resampled_count / 5e7),
            "evaluate_scores": evaluation,
            "describe_risk": evaluation,
            "write_tables": _Cost(1, 5e7, table_seconds),
            "write_report": _Cost(1 + traits // 4, 5e7 * threads, table_seconds),
        }[rule]


def _estimate_text_bytes(path: Path) -> int:
    size = path.stat().st_size if path.exists() else 0
    return size * (_COMPRESSION_RATIO if path.suffix in (".gz", ".zst", ".xlsx") else 1)


def _estimate_sample_count(genotype_paths: Sequence[Path], table_paths: Sequence[Path]) -> float:
    if genotype_paths and (sidecar_paths := get_sidecar_paths(genotype_paths[0])):
        return sidecar_paths[-1].read_bytes().count(b"\n")
    return min(max(map(_estimate_text_bytes, table_paths), default=0) / _BYTES_PER_SAMPLE_LINE, 1e6)


def _estimate_variant_count(path: Path, sample_count: float) -> float:
    size = path.stat().st_size
    if requires_transcoding(path):
        return size * (0.25 if path.suffix == ".vcf" else _GENOTYPES_PER_COMPRESSED_BYTE) / sample_count
    if get_format(path) == "plink1":
        return 4 * size / sample_count
    return _estimate_text_bytes(get_sidecar_paths(path)[0]) / _BYTES_PER_VARIANT_LINE
