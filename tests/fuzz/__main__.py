"""Fuzz the parsers with numba's bounds checks: python -m tests.fuzz [--seconds N] [--seed N] [TARGET].

A case fails on any exception other than `InputError`, on a timeout, and on excessive memory. Its seed
reproduces it, and its input file is kept.
"""

import argparse
import faulthandler
import os
import random
import resource
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

CASE_TIMEOUT_SECONDS = 120  # The first case compiles the kernels.
MAX_RESIDENT_KIB = 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", choices=["vcf", "bgen", "tables"])
    parser.add_argument("--seconds", type=float, default=60, help="duration per target")
    parser.add_argument("--seed", type=int, default=0, help="seed of the first case")
    arguments = parser.parse_args()
    directory = Path(tempfile.mkdtemp(prefix="prsflow-fuzz-"))
    # Cached kernels have no bounds checks, so these are compiled into an empty cache.
    os.environ |= {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(directory / "kernels")}
    from tests.fuzz.genotypes import run_bgen_case, run_vcf_case
    from tests.fuzz.tables import run_table_case

    cases = {"vcf": run_vcf_case, "bgen": run_bgen_case, "tables": run_table_case}
    failure_count = 0
    for target in arguments.targets or cases:
        seed, deadline = arguments.seed, time.monotonic() + arguments.seconds
        while time.monotonic() < deadline:
            case_directory = directory / f"{target}-{seed}"
            case_directory.mkdir()
            faulthandler.dump_traceback_later(CASE_TIMEOUT_SECONDS, exit=True)
            try:
                cases[target](random.Random(seed), case_directory)
                shutil.rmtree(case_directory)
            except Exception:
                failure_count += 1
                sys.stderr.write(f"{case_directory}\n{traceback.format_exc(limit=-3)}")
            if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > MAX_RESIDENT_KIB:
                sys.exit(f"{target}, seed {seed}: resident memory exceeded {MAX_RESIDENT_KIB:,} KiB.")
            seed += 1
        sys.stdout.write(f"{target}: {seed - arguments.seed:,} cases\n")
    faulthandler.cancel_dump_traceback_later()
    if failure_count:
        sys.exit(f"{failure_count} case(s) failed. Their inputs are in {directory}.")
    shutil.rmtree(directory)


if __name__ == "__main__":
    faulthandler.enable()
    main()
