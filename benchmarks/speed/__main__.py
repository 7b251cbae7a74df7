"""Time prsflow and its peers on simulated cohorts, and check that the results agree.

The exit status is 1 if any result disagrees. A missed target is marked in its row.
"""

import argparse
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.speed import (
    bootstrap,
    commands,
    gwas,
    kernels,
    real_size,
    releases,
    scoring,
    structure,
    study,
)
from benchmarks.speed.harness import SIZES, Harness
from benchmarks.speed.tables import Comparison, print_header, print_row

COMPARISONS: dict[str, Callable[[Harness], Mapping[Any, Comparison]]] = {
    "linear": gwas.compare_linear,
    "linear-complete": partial(gwas.compare_linear, missing_rate=0),
    "logistic": gwas.compare_logistic,
    "clumping": gwas.compare_clumping,
    "scoring": scoring.compare_calls,
    "kinship": structure.compare_kinship,
    "pcs": structure.compare_pcs,
    "bootstrap": bootstrap.compare_bootstrap,
    "dosage-gwas": gwas.compare_dosages,
    "dosage-scoring": scoring.compare_dosages,
    "vcf-scoring": scoring.compare_vcf,
    "study": study.compare_study,
}
STANDALONE_TABLES = {
    "commands": commands.print_table,
    "kernels": kernels.print_table,
    "scale": study.print_scaling_table,
}
ROWS_BY_SECTION = {"releases": list(releases.ROWS), "real-size": list(real_size.ROWS)}
SECTIONS = [*COMPARISONS, *STANDALONE_TABLES, *ROWS_BY_SECTION]
CASES = [*SECTIONS, *(f"{section}/{row}" for section, rows in ROWS_BY_SECTION.items() for row in rows)]
LARGE_SECTIONS = ("scale", "real-size")
# Each of these environment variables would slow either prsflow or a peer.
UNSET_VARIABLES = (
    *("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OPENBLAS_NUM_THREADS"),
    *("OMP_NUM_THREADS", "PYTHONDONTWRITEBYTECODE"),
)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "--peers", type=Path, default=Path(".tools/peers"), help="the directory that install-peers.sh wrote"
    )
    parser.add_argument("--size", choices=SIZES, default="standard")
    parser.add_argument(
        "--only",
        help=f"a comma-separated subset of {', '.join(CASES)}; "
        f"default: all, but {' and '.join(LARGE_SECTIONS)} only at size large",
    )
    parser.add_argument("--work", type=Path, help="keep inputs here, for later runs with the same --seed")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="default: rng")
    parser.add_argument("--repeats", type=int, default=1, help="report the median of this many runs")
    parser.add_argument(
        "--fractions", type=float, nargs="+", default=[0.1, 1], help="of real-size's variants; default: 0.1 1"
    )
    parser.add_argument(
        "--baseline", type=Path, help=f"a checkout of {releases.BASELINE_COMMIT}; default: made in --peers"
    )
    parser.add_argument(
        "--generate-only", action="store_true", help="write the inputs of releases and real-size to --work"
    )
    options = parser.parse_args()
    default_cases = [case for case in SECTIONS if case not in LARGE_SECTIONS or options.size == "large"]
    options.only = options.only.split(",") if options.only else default_cases
    if unknown := [case for case in options.only if case not in CASES]:
        parser.error(f"--only has the unknown case '{unknown[0]}': choose from {', '.join(CASES)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not all(0 < fraction <= 1 for fraction in options.fractions):
        parser.error("--fractions must be above 0 and at most 1")
    if options.generate_only and not (
        options.work and all(case.partition("/")[0] in ROWS_BY_SECTION for case in options.only)
    ):
        parser.error(f"--generate-only requires --work, and --only with {' or '.join(ROWS_BY_SECTION)}")
    if COMPARISONS.keys() & options.only and not (options.peers / "viprs").is_dir():
        parser.error(f"--peers {options.peers} has no viprs directory: run benchmarks/install-peers.sh")
    return options


def select_rows(section: str, cases: list[str]) -> list[str]:
    return [row for row in ROWS_BY_SECTION[section] if section in cases or f"{section}/{row}" in cases]


def print_comparisons(harness: Harness, cases: list[str]) -> bool:
    """Print the table of comparisons, and return True if every result agrees with the peer's."""
    print_header(*Comparison.COLUMNS)
    rows = []
    for case in cases:
        for row in COMPARISONS[case](harness).values():
            print_row(*row.format_cells())
            rows.append(row)
    print("\nLD and the Bayesian fit are timed separately by `make benchmark-accuracy`.")
    if "study" in cases:
        study.print_chain_table(harness)
    return all(row.agreement.is_within_tolerance for row in rows)


def main() -> None:
    options, start_time = parse_options(), time.perf_counter()
    for name in UNSET_VARIABLES:
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory(prefix="prsflow-speed-") as temporary_directory:
        work_directory = (
            options.work or Path(temporary_directory)
        ).resolve() / f"{options.size}-{options.seed}"
        harness = Harness(
            options.peers.resolve(), work_directory, SIZES[options.size], options.seed, options.repeats
        )
        print(
            f"Size {options.size}, seed {options.seed}, {harness.threads} cores. Cohorts: samples x variants."
        )
        cases = [case for case in COMPARISONS if case in options.only]
        all_agree = not cases or print_comparisons(harness, cases)
        if rows := select_rows("releases", options.only):
            baseline = options.baseline or options.peers / f"prsflow-{releases.BASELINE_COMMIT}"
            all_agree &= releases.print_table(harness, rows, baseline.resolve(), options.generate_only)
        for case, print_table in STANDALONE_TABLES.items():
            if case in options.only:
                print_table(harness)
        rows = select_rows("real-size", options.only)
        real_size.print_tables(harness, rows, options.fractions, options.generate_only)
    print(f"\nThe benchmark took {(time.perf_counter() - start_time) / 60:.1f} minutes.")
    sys.exit(0 if all_agree else "Some results DIFFER from the peer's.")


if __name__ == "__main__":
    main()
