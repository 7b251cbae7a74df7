import gzip
import os
import shutil
from unittest import mock

import numpy as np
import pysam
import pysam.bcftools
import pytest

from prsflow.core.errors import InputError
from prsflow.io.genotypes import opening, vcf_index
from tests.cli.support import run_score
from tests.io.genotypes.files import write_vcf

IDS = [f"p{index}" for index in range(60)]
SITES = [f"1 {1000 * index} rs{index} G A" for index in range(1, 41)]
SITES += [
    "1 50000 rs50 GTTC GTTA",
    "1 50000 rs51 G T",
    "1 50002 rs52 T C",
    "1 60000 rs60 G A,C",
    "1 70000 . G A",
]
ROWS = ["rs3 1 3000 A G", "rs30 1 30000 G A", "rs60 1 60000 C G", "rs70 1 70000 a g"]
ROWS += [". 1 50003 A C", ". 1 5 A G", ". 2 5 A G"]


@pytest.fixture(autouse=True)
def accept_small_files(monkeypatch):
    monkeypatch.setattr(vcf_index, "_MIN_FILE_BYTES_PER_LOCUS", 1)


def write_indexed(directory, name="a.vcf.gz", index_format="tbi", sites=SITES, ids=IDS):
    random = np.random.default_rng(0)
    calls = ["0/0", "0/0", "0|1", "1/1", "./." if len(ids) > 50 else "1/0"]
    records = [" ".join([site, ". . . GT", *random.choice(calls, len(ids))]) for site in sites]
    path = write_vcf(directory / name.removesuffix(".gz"), ids, records)
    if name.endswith(".gz"):
        pysam.tabix_compress(str(path), str(directory / name))
    pysam.bcftools.index(f"--{index_format}", str(directory / name))
    return directory / name


def compare_with_full_read(path, monkeypatch, rows=ROWS, **settings):
    """Assert that the scores and the log equal those without the index. Return True if it was used."""
    directory, source_paths, transcode_file = path.parent, [], opening.transcode_file
    monkeypatch.setattr(
        opening,
        "transcode_file",
        lambda *arguments: source_paths.append(arguments[0]) or transcode_file(*arguments),
    )
    lines = ["rsID chr_name chr_position effect_allele other_allele effect_weight"]
    lines += [f"{row} {0.1 * index:g}" for index, row in enumerate(rows, 1)]
    (directory / "w.txt").write_text("\n".join(lines) + "\n")
    outputs = []
    for genotypes in (path, shutil.copy(path, path.with_name(f"copy.{path.name}"))):
        run_score(directory, [directory / "w.txt"], genotypes, min_coverage=0, logs=directory, **settings)
        log = gzip.decompress((directory / "w.matching.tsv.gz").read_bytes())
        outputs.append(((directory / "scores.tsv").read_bytes(), log))
    assert outputs[0] == outputs[1]
    return path not in source_paths


@pytest.mark.parametrize(
    ("name", "index_format"), [("a.vcf.gz", "tbi"), ("a.vcf.gz", "csi"), ("a.bcf", "csi")]
)
def test_an_index_gives_the_scores_and_log_of_a_full_read(tmp_path, monkeypatch, name, index_format):
    path = write_indexed(tmp_path, name, index_format, [*SITES, "X 5000000 rs99 G A"])
    assert compare_with_full_read(path, monkeypatch)


@pytest.mark.parametrize(
    ("sites", "rows"),
    [
        ([], ["rs7 1 7001 A G"]),
        ([], ["rs7 1 8000 C G"]),
        ([], ["rs7 NA NA A G"]),
        (["X 5000000 rs99 G A"], ["rs99 X 5000000 A G"]),
        (["30 100 rs99 G A"], []),
        (["1 400000000 rs98 G A", "2 400000000 rs99 G A"], []),
        (["2 0 rs99 G A"], []),
    ],
)
def test_the_whole_file_is_read_if_other_records_may_matter(tmp_path, monkeypatch, sites, rows):
    assert not compare_with_full_read(write_indexed(tmp_path, sites=SITES + sites), monkeypatch, ROWS + rows)


def test_a_small_cohort_is_read_in_full(tmp_path, monkeypatch):
    assert not compare_with_full_read(write_indexed(tmp_path, ids=IDS[:20]), monkeypatch)


def test_many_loci_are_read_in_full(tmp_path, monkeypatch):
    monkeypatch.setattr(vcf_index, "_MAX_LOCI", 3)
    assert not compare_with_full_read(write_indexed(tmp_path), monkeypatch)


def test_an_index_older_than_its_file_is_ignored(tmp_path, monkeypatch):
    path = write_indexed(tmp_path)
    os.utime(f"{path}.tbi", (0, path.stat().st_mtime - 1))
    assert not compare_with_full_read(path, monkeypatch)


@pytest.mark.parametrize(("name", "index_format"), [("a.vcf.gz", "tbi"), ("a.bcf", "csi")])
@pytest.mark.parametrize("fault", ["corrupt", "of another file"])
def test_an_unusable_index_is_ignored(tmp_path, monkeypatch, name, index_format, fault):
    path = write_indexed(tmp_path, name, index_format)
    other_path = write_indexed(tmp_path, f"other.{name}", index_format, SITES[:9], [*IDS, "extra"])
    data = b"text" if fault == "corrupt" else (tmp_path / f"{other_path.name}.{index_format}").read_bytes()
    (tmp_path / f"{name}.{index_format}").write_bytes(data)
    assert not compare_with_full_read(path, monkeypatch)


def test_an_invalid_scored_record_is_reported_with_the_users_path(tmp_path, monkeypatch):
    path = write_indexed(tmp_path, sites=[*SITES, "1 80000 rs80 G A . . . GT"])
    with pytest.raises(InputError, match=r"a\.vcf\.gz, at 1:80000: the record has 64 sample columns"):
        compare_with_full_read(path, monkeypatch, [*ROWS, "rs80 1 80000 A G"])


@pytest.mark.parametrize(("name", "index_format"), [("a.vcf.gz", "tbi"), ("a.bcf", "csi")])
def test_a_corrupt_block_is_not_read_as_an_absent_variant(tmp_path, monkeypatch, name, index_format):
    sites = [f"1 {20_000 * index} . G A" for index in range(1, 3001)]
    path = write_indexed(tmp_path, name, index_format, sites)
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 10] = bytes(10)
    path.write_bytes(data)
    os.utime(f"{path}.{index_format}")
    rows = [f". 1 {20_000 * index} A G" for index in range(1, 3001, 50)]
    with pytest.raises(InputError, match=rf"/{name}.* cannot be read"):
        compare_with_full_read(path, monkeypatch, rows)


def test_files_split_by_chromosome_are_all_read_through_their_indexes(tmp_path):
    for chromosome in (1, 2, 3):
        sites = [f"{chromosome} {index}000 rs{chromosome}{index} G A" for index in range(1, 9)]
        write_indexed(tmp_path, f"chr{chromosome}.vcf.gz", sites=sites)
    weights, tables = tmp_path / "w.txt", []
    weights.write_text(
        "rsID chr_name chr_position effect_allele effect_weight\nrs14 1 4000 A 1\nrs35 3 5000 G 3\n"
    )
    for expected_count in (3, 0):
        with mock.patch.object(vcf_index, "_copy_contig", wraps=vcf_index._copy_contig) as copy_contig:
            tables.append(run_score(tmp_path, [weights], tmp_path / "chr{chrom}.vcf.gz"))
        assert copy_contig.call_count == expected_count
        (tmp_path / "chr2.vcf.gz.tbi").unlink(missing_ok=True)
    assert tables[0].equals(tables[1])
