import os
from pathlib import Path

import pytest

from tests.studies import run_command


@pytest.fixture(scope="session")
def public_data():
    """The directory of real public files, which are not part of the repository."""
    directory = os.environ.get("PRSFLOW_TEST_DATA")
    if not directory:
        pytest.skip("PRSFLOW_TEST_DATA is not set")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def reference():
    """Simulated tables with the answers that R gives for them."""
    return Path(__file__).parent / "reference"


@pytest.fixture(scope="session")
def small_cohort(tmp_path_factory):
    """Simulated files that tests must not change. There are too few variants for kinship."""
    from prsflow.simulate.cohort import simulate_cohort

    directory = tmp_path_factory.mktemp("cohort")
    simulate_cohort(directory, people=1_501, variants=2_500, chromosomes=3, relatives=0, seed=5, threads=1)
    return directory


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The output directory of the demo, run locally."""
    directory = tmp_path_factory.mktemp("demo")
    run_command(directory, "run")
    return directory / "results/demo"
