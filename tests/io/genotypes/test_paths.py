import subprocess
import sys
from pathlib import Path

import pytest

from prsflow.core.errors import InputError
from prsflow.io.genotypes.paths import expand_paths, get_sidecar_paths, requires_transcoding


@pytest.fixture
def touch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def create_files(*names):
        for name in names:
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).touch()
        return list(map(Path, names))

    return create_files


@pytest.mark.parametrize("pattern", ["[a] {b}/c{chrom}.v1.bed", "[a] {b}/c{chrom}.v1"])
def test_paths_are_in_chromosome_order(touch, pattern):
    paths = touch(*(f"[a] {{b}}/c{name}.v1.bed" for name in ("01", "2", "chr10", "X", "MT")))
    touch("[a] {b}/call.v1.bed")
    assert expand_paths([pattern]) == paths


def test_the_chromosome_may_be_named_twice(touch):
    paths = touch("1/c1.vcf.gz", "2/c2.vcf.gz")
    assert expand_paths(["{chrom}/c{chrom}.vcf.gz"]) == paths


@pytest.mark.parametrize("name", ["a.b", "a.b.pgen", "a.b.psam", "a.b.pvar.zst"])
def test_a_fileset_resolves_from_its_prefix_or_any_member(touch, name):
    pgen, *sidecar_paths = touch("a.b.pgen", "a.b.pvar.zst", "a.b.psam")
    assert expand_paths([name]) == [pgen]
    assert get_sidecar_paths(pgen) == sidecar_paths


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["a"], "a.bed or a.pgen"),
        (["nothing.bed"], "no genotype file at nothing.bed"),
        (["nothing{chrom}"], "No genotype file matches"),
        (["c*.bed"], "{chrom} instead of"),
        (["a.ped"], "must end in one of .bed"),
        (["."], "is a directory"),
        (["a.bed", "link.bed"], "same genotype file"),
        (["c{chrom}", "c2"], "same genotype file"),
        (["c{chrom}", "c{chrom}.bed"], "same genotype file"),
        (["gap{chrom}"], "no file for chromosome 7"),
    ],
)
def test_invalid_patterns_are_rejected(touch, patterns, message):
    touch("a.bed", "a.pgen", "a.ped", "c2.bed", *(f"gap{code}.bed" for code in range(1, 23) if code != 7))
    Path("link.bed").symlink_to("a.bed")
    with pytest.raises(InputError, match=message):
        expand_paths(patterns)


def test_only_bgen_and_vcf_require_transcoding():
    names = ["a.bed", "a.pgen", "a.bgen", "a.vcf", "a.vcf.gz", "a.bcf"]
    assert [requires_transcoding(Path(name)) for name in names] == [False, False, True, True, True, True]


def test_paths_import_no_numerical_library():
    code = "import sys, prsflow.io.genotypes.paths; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "header", ["# rsid\tchromosome\tposition\tgenotype", "RSID,CHROMOSOME,POSITION,RESULT"]
)
def test_consumer_raw_data_is_identified(tmp_path, header):
    (tmp_path / "genome.txt").write_text(f"# A comment\n{header}\nrs1\t1\t1000\tAA\n")
    with pytest.raises(InputError, match=r"consumer raw-data file.*bcftools convert --tsv2vcf"):
        expand_paths([str(tmp_path / "genome.txt")])
