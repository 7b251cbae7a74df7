"""After `remove`, nothing under `output` depends on, or names, a withdrawn sample."""

import gzip
import shutil

import numpy as np
import pytest

from prsflow.io.genotypes.opening import open_genotypes
from tests.io.genotypes.files import write_genotypes
from tests.studies import list_differences, make_small_study, read_table, run_study


def read_all_files(directory):
    """Return every file's bytes, but for those that hold times or the input files' checksums."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {
        str(path.relative_to(directory)): (gzip.decompress if path.suffix == ".gz" else bytes)(
            path.read_bytes()
        )
        for path in paths
        if not {"logs", "settings", "stamp.json", "provenance.json", "checksums.pkl"} & set(path.parts)
    }


@pytest.mark.studies
def test_a_withdrawn_samples_values_leave_no_trace(tmp_path, small_cohort):
    """A study that once held the sample ends with the same bytes as one with other values for it."""
    samples = read_table(small_cohort, "phenotypes.tsv").head(600)
    counts = open_genotypes([small_cohort / "cohort.bed"]).read(np.arange(500)).to_dense()[:, :600]
    withdrawn_id = samples["IID"][7]
    config = make_small_study(small_cohort, genotypes="cohort.vcf.gz", samples="samples.tsv")
    (tmp_path / "withdrawn.txt").write_text(f"{withdrawn_id}\n")

    def write_inputs():
        write_genotypes(tmp_path / "cohort.vcf.gz", counts, samples["IID"])
        samples.to_csv(tmp_path / "samples.tsv", sep="\t", index=False)

    write_inputs()
    run_study(tmp_path, config | {"traits": config["traits"] | {"t2d": {"type": "binary"}}})
    run_study(tmp_path, config | {"remove": "withdrawn.txt"})
    files = read_all_files(tmp_path / "out")
    assert [name for name, data in files.items() if withdrawn_id.encode() in data] == []

    shutil.rmtree(tmp_path / "out")
    samples.loc[7, ["height", "age"]], counts[:, 7] = (150, 45), 2 - counts[:, 7]
    write_inputs()
    run_study(tmp_path, config | {"remove": "withdrawn.txt"})
    assert list_differences(files, read_all_files(tmp_path / "out")) == []
