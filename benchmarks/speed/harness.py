"""The cohort sizes, and the harness that times a process."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from prsflow.core.parallel import count_available_cores

SCRIPT_DIRECTORY = Path(__file__).parent


class Shape(NamedTuple):
    sample_count: int
    variant_count: int

    def __str__(self) -> str:
        return f"{self.sample_count:,} x {self.variant_count:,}"


@dataclass(frozen=True)
class Size:
    """No sample count is a multiple of 4, so that every row of a .bed file ends in padding."""

    main: Shape
    clumping: Shape
    structure: Shape
    dosages: Shape
    growth: tuple[Shape, Shape]
    real_study: Shape
    mixed_model: Shape
    ld_panel: Shape
    evaluation_sample_counts: tuple[int, int]
    bootstrap_sample_count: int
    sumstats_row_count: int


SMALL, STANDARD, LARGE = Shape(5_003, 20_000), Shape(50_003, 100_000), Shape(100_003, 500_000)
_FULL_SIZE_FIELDS: dict[str, Any] = {
    "structure": Shape(24_999, 44_000),
    "growth": (STANDARD, LARGE),
    "real_study": Shape(10_003, 1_100_000),
    "mixed_model": LARGE,
    "ld_panel": Shape(427, 269_000),
    "evaluation_sample_counts": (10_003, 500_003),
    "bootstrap_sample_count": 50_003,
    "sumstats_row_count": 10_000_000,
}
SIZES = {
    "small": Size(
        main=SMALL,
        clumping=SMALL,
        structure=SMALL,
        dosages=Shape(2_003, 5_000),
        growth=(Shape(2_003, 5_000), SMALL),
        real_study=Shape(2_003, 22_000),
        mixed_model=SMALL,
        ld_panel=Shape(427, 10_000),
        evaluation_sample_counts=(1_003, 10_003),
        bootstrap_sample_count=5_003,
        sumstats_row_count=200_000,
    ),
    "standard": Size(
        main=STANDARD, clumping=Shape(10_003, 100_000), dosages=Shape(10_003, 20_000), **_FULL_SIZE_FIELDS
    ),
    "large": Size(
        main=LARGE, clumping=Shape(10_003, 500_000), dosages=Shape(50_003, 50_000), **_FULL_SIZE_FIELDS
    ),
}


class Timing(NamedTuple):
    """`megabytes` is the peak resident memory of the largest process."""

    seconds: float
    megabytes: float

    def scale_time(self, factor: float, fixed_seconds: float) -> Timing:
        """Return the timing of `factor` times the work, of which `fixed_seconds` is not scaled."""
        return self._replace(seconds=fixed_seconds + factor * max(self.seconds - fixed_seconds, 0))


@dataclass(frozen=True)
class Harness:
    peers_directory: Path
    work_directory: Path
    size: Size
    seed: int
    repeats: int
    threads: int = count_available_cores()

    @property
    def output_directory(self) -> Path:
        """The working directory of every timed process."""
        (self.work_directory / "out").mkdir(parents=True, exist_ok=True)
        return self.work_directory / "out"

    def write_config(self, name: str, config: dict[str, Any]) -> Path:
        """Write out/`name`.yaml. The results go to out/`name`, unless `config` has an `output`."""
        path = self.output_directory / f"{name}.yaml"
        path.write_text(yaml.safe_dump({"output": name} | config, sort_keys=False))
        return path

    def time_command(self, *command: object, stale_paths: Sequence[Path] = (), **environment: str) -> Timing:
        """Return the median timing, removing `stale_paths` before each run.

        The first run is discarded if it compiled a kernel.
        """
        argv = [str(argument) for argument in command]
        timings = []
        for attempt in range(self.repeats + 1):
            for path in stale_paths:
                remove_path(path)
            process = subprocess.run(
                [sys.executable, "-I", "-S", SCRIPT_DIRECTORY / "meter.py", *argv],
                cwd=self.output_directory,
                env=os.environ | {"NUMBA_DEBUG_CACHE": "1"} | environment,
                capture_output=True,
                text=True,
            )
            if process.returncode:
                sys.exit(
                    f"{process.stderr[-3000:]}\nExit status {process.returncode} from: {shlex.join(argv)}"
                )
            if attempt or "[cache] data saved" not in process.stderr:
                timings.append(Timing(*map(float, process.stdout.split())))
            if len(timings) == self.repeats:
                break
        return sorted(timings)[len(timings) // 2]

    def time_prsflow(self, *arguments: object, stale_paths: Sequence[Path] = ()) -> Timing:
        stale_paths = [*stale_paths, self.output_directory / "prsflow.tsv"]  # A stage may have written it.
        return self.time_command(
            Path(sys.executable).with_name("prsflow"), *arguments, stale_paths=stale_paths
        )

    def time_stage(self, name: str, *arguments: object) -> Timing:
        return self.time_command(sys.executable, "-P", SCRIPT_DIRECTORY / "stages.py", name, *arguments)

    def time_plink2(self, *arguments: object, blas_threads: int = 1) -> Timing:
        """Write out/peer.*. Except in --pca, plink2's own threads are slowed by those of OpenBLAS."""
        common_options = ("--threads", self.threads, "--out", "peer")
        return self.time_command(
            "plink2", *common_options, *arguments, OPENBLAS_NUM_THREADS=str(blas_threads)
        )


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
