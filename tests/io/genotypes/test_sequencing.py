"""gVCFs, variant-only VCFs and their merges, against the genotypes that they leave implicit."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from prsflow.core.errors import InputError
from tests.io.genotypes.files import read_all, write_genotypes, write_vcf

NAN = np.nan
CARRIERS = [f"1 {position} . A G . . . GT 0/1" for position in range(101, 125, 4)]


@pytest.fixture
def fasta(tmp_path):
    """Position 4 * i + 1 is A."""
    (tmp_path / "reference.fa").write_text(">chr1 description\n" + "ACGTacgt\n" * 100)
    return str(tmp_path / "reference.fa")


def create_sites(*rows):
    sites = pd.DataFrame(rows, columns=["position", "effect_allele", "other_allele"])
    return sites.assign(id="rs" + sites["position"].astype(str), chromosome="1")


def read_by_variant(*paths, **options):
    """Return the counts by 'position REF ALT'."""
    genotypes, counts = read_all(*paths, **options)
    variants = genotypes.variants
    keys = variants["position"].astype(str) + " " + variants["other_allele"] + " " + variants["effect_allele"]
    assert keys.is_unique
    return dict(zip(keys, np.nan_to_num(counts, nan=-1).tolist(), strict=True))


@pytest.mark.parametrize("extension", ["vcf", "bcf"])
@pytest.mark.parametrize("symbol", ["<NON_REF>", "<*>"])
def test_reference_blocks_take_their_alleles_from_the_fasta(tmp_path, fasta, symbol, extension):
    records = [f"1 1 . A {symbol} . . END=8 GT:DP 0/0:9", f"1 9 . A G,{symbol} . . . GT 0/1"]
    records += [f"1 10 . C {symbol} . . END=20 GT:DP 0/0:0", f"1 30 . N {symbol} . . END=40 GT 0/0"]
    path = write_vcf(tmp_path / f"a.{extension}", ["a"], records)
    sites = create_sites((5, "A", "C"), (9, "G", "A"), (13, "T", "A"), (25, "G", "A"), (30, "T", ""))
    # 13 has no reads, and 25 is in no block.
    expected = {"1 A 0": [0], "5 A C": [0], "9 A G": [1], "10 C 0": [-1], "13 A T": [-1], "30 C T": [0]}
    assert read_by_variant(path, sites=sites, fasta=fasta) == expected
    with pytest.raises(InputError, match=r"3 scored site.*1:5, are inside reference blocks.*`fasta`"):
        read_all(path, sites=sites)


def test_omitted_sites_are_reference_only_with_a_fasta(tmp_path, fasta):
    path = write_vcf(tmp_path / "a.vcf", ["a"], [*CARRIERS, "1 401 . ACG A . . . GT 1/1"])
    sites = create_sites(
        *[(5, "a", "g"), (6, "C", ""), (101, "G", "A"), (105, "T", "A"), (197, "AT", "A")],
        *[(9, "T", "C"), (193, "AC", "A"), (402, "T", "C")],  # Other strand; ambiguous REF; deleted.
        (301, "AT", "A"),  # The indel at 401 is near enough to be another alignment of it.
    )
    counts, written = read_by_variant(path, sites=sites, fasta=fasta), read_by_variant(path)
    assert counts == written | {"5 A G": [0], "6 C 0": [0], "105 A T": [0], "197 A AT": [0]}
    with pytest.raises(InputError, match=r"are omitted.*`fasta`"):
        read_all(path, sites=sites)
    assert len(read_by_variant(path, sites=sites, missing_calls="impute")) == 7
    assert len(read_by_variant(path, sites=create_sites((101, "G", "A")))) == 7
    with pytest.raises(InputError, match="such as rs5, have no position"):
        read_all(path, sites=sites.assign(position=0), fasta=fasta)


def test_an_array_vcf_is_not_filled_from_the_fasta(tmp_path, fasta):
    path = write_vcf(
        tmp_path / "a.vcf", ["a"], [*CARRIERS, *(f"1 {end}01 . A G . . . GT 0/0" for end in "234")]
    )
    assert len(read_by_variant(path, sites=create_sites((5, "G", "A")), fasta=fasta)) == 9


def test_a_site_is_not_inferred_where_another_file_has_it(tmp_path, fasta):
    paths = [write_vcf(tmp_path / f"{index}.vcf", ["a"], CARRIERS[index::2]) for index in range(2)]
    counts = read_by_variant(*paths, sites=create_sites((5, "G", "A"), (101, "G", "A")), fasta=fasta)
    assert (counts["5 A G"], counts["101 A G"]) == ([0], [1])


def test_another_build_is_rejected(tmp_path, fasta):
    path = write_vcf(tmp_path / "a.vcf", ["a"], CARRIERS)
    with pytest.raises(InputError, match="same genome build"):
        read_all(path, sites=create_sites(*((position, "G", "A") for position in range(1, 41))), fasta=fasta)
    write_vcf(path, ["a"], [record.replace("A G", "C G") for record in CARRIERS])
    with pytest.raises(InputError, match="REF allele of only 0 of 6 records"):
        read_all(path, sites=create_sites((5, "G", "A")), fasta=fasta)


@pytest.mark.parametrize("extension", ["vcf", "bcf", "pgen", "bgen", "bed"])
def test_merged_variant_only_calls_require_a_declaration(tmp_path, extension):
    counts = np.random.default_rng(0).binomial(2, 0.25, (20, 60)).astype(float)
    merged = np.where(counts == 0, NAN, counts)
    path = write_genotypes(tmp_path / f"a.{extension}", merged)
    with pytest.raises(InputError, match=r"none is homozygous reference.*`missing_calls`"):
        read_all(path)
    assert_array_equal(read_all(path, missing_calls="reference")[1], counts)
    assert_array_equal(read_all(path, missing_calls="impute")[1], merged)


def test_a_merged_bed_with_swapped_alleles_is_rejected(tmp_path):
    counts = np.random.default_rng(0).binomial(2, 0.25, (20, 60)).astype(float)
    path = write_genotypes(tmp_path / "a.bed", np.where(counts == 0, NAN, 2 - counts))
    with pytest.raises(InputError, match="`missing_calls`"):
        read_all(path)
    with pytest.raises(InputError, match="which allele is REF"):
        read_all(path, missing_calls="reference")


def test_one_file_per_sample_gives_each_its_genotypes(tmp_path, fasta):
    variant_only = write_vcf(tmp_path / "a.vcf", ["a"], CARRIERS)
    records = ["1 101 . A <NON_REF> . . END=110 GT 0/0", "1 201 . A T,<NON_REF> . . . GT 1/1"]
    gvcf = write_vcf(tmp_path / "b.vcf", ["b"], records)
    sites = create_sites((101, "G", "A"), (105, "G", "A"), (113, "G", "A"))
    counts = read_by_variant(variant_only, gvcf, sites=sites, fasta=fasta)
    assert [counts[key] for key in ("101 A G", "105 A G", "113 A G", "201 A T")] == [
        [1, 0],
        [1, 0],
        [1, -1],
        [0, 2],
    ]
    assert "101 A 0" not in counts


@pytest.mark.parametrize("extension", ["bed", "pgen", "bgen"])
def test_a_converted_variant_only_vcf_is_rejected(tmp_path, extension):
    counts = np.tile([[1.0], [2.0]], (8, 1))
    path = write_genotypes(tmp_path / f"a.{extension}", counts)
    with pytest.raises(InputError, match=r"converted from a variant-only VCF.*`fasta`"):
        read_all(path)
    assert_array_equal(read_all(path, missing_calls="impute")[1], counts)
