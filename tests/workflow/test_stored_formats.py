"""What users stored with an earlier release opens in this one.

Each archive in stored/ holds a study's inputs, its config and its output directory, as written by the release
of that format version. The report and the figures are truncated to save space.
"""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.studies import list_differences, parse_steps, read_results, read_table, run_command


@pytest.fixture(params=sorted(Path(__file__).parent.glob("stored/*.tar.xz")), ids=lambda path: path.name)
def stored_study(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_stored_weights_reproduce_the_stored_scores(stored_study):
    paths = sorted(stored_study.glob("out/weights/*"))
    run_command(stored_study, "score", *paths, "--genotypes", "data/cohort.bed", "--output", "scores.tsv")
    expected = read_table(stored_study, "out/individuals/scores.tsv.gz")
    actual = read_table(stored_study, "scores.tsv")
    assert sorted(actual) == sorted(expected)
    for column in expected.columns[1:]:
        np.testing.assert_allclose(actual[column], expected[column], atol=1e-6 * expected[column].std())


@pytest.mark.studies
def test_a_stored_study_reruns_in_its_directory_and_its_provenance_replays(stored_study):
    shutil.copy(stored_study / "out/provenance.json", stored_study / "provenance.json")
    assert "GWAS" in parse_steps(run_command(stored_study, "run", "study.yaml"))
    assert (stored_study / "out/report.html").stat().st_size > 0

    output_text = run_command(stored_study, "run", "provenance.json", "--config", "output=replayed")
    assert "prsflow was 0.1.0" in output_text
    assert "checksum differs" not in output_text
    assert list_differences(read_results(stored_study / "out"), read_results(stored_study / "replayed")) == []
