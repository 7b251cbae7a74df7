import struct

import numpy as np
import pgenlib
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from prsflow.core.errors import InputError
from prsflow.domain.genotypes.blocks import Calls
from prsflow.io.genotypes import sidecars
from prsflow.io.genotypes.bed import open_bed, write_bed
from prsflow.io.genotypes.opening import open_genotypes, validate_files
from tests.io.genotypes.files import draw_counts, read_all, write_genotypes


@pytest.fixture
def bed(tmp_path):
    return write_genotypes(tmp_path / "a.bed", draw_counts(4, 3))


@pytest.fixture
def pgen(tmp_path):
    return write_genotypes(tmp_path / "a.pgen", draw_counts(4, 3))


@pytest.mark.parametrize("chunk_bytes", [7, 2**20])
def test_irregular_whitespace_and_ids_are_parsed_verbatim(bed, monkeypatch, chunk_bytes):
    monkeypatch.setattr(sidecars, "_CHUNK_BYTES", chunk_bytes)
    fam = '\ufeff007  007 0 0 1 -9\r\n\r\n\tNA\tNA\t0\t0\tF\tNA \r\n#1 "1e5 0 0 -9 1.5'
    bim = "chr1 007 0 1e+05 a g\r\n  23\tNA 0.5  7 0 ct\n\n0 . 0 9 D d\n2 rs4 0 -5 . .\n\n"
    bed.with_suffix(".fam").write_bytes(fam.encode())
    bed.with_suffix(".bim").write_bytes(bim.encode())
    validate_files([bed])
    genotypes = open_genotypes([bed])
    assert genotypes.samples.to_numpy().tolist() == [["007", "007", 1], ["NA", "NA", 2], ["#1", '"1e5', 0]]
    assert genotypes.variants.iloc[:, :5].to_numpy().tolist() == [
        ["1", 100_000, "007", "A", "G"],
        ["X", 7, "NA", "0", "CT"],
        ["0", 0, ".", "D", "d"],
        ["0", 0, "rs4", "0", "0"],
    ]


@pytest.mark.parametrize(
    ("extension", "old", "new", "message"),
    [
        (".fam", "p1 p1", "\np1 p 1", "a.fam, line 3: 7 columns"),
        (".fam", "p1 p1", "p1 p0", "more than once, such as 'p0'"),
        (".fam", " ", ",", "first line has 1 column"),
        (".fam", "p2 p2 0 0 0 -9\n", "p2 p2 0 0 0 -9\nq q 0 0 0 -9\nr r 0 0 0 -9\n", "5 samples"),
        (".bim", "\t400\tA\tG\n", "", "a.bim, line 4: 3 columns"),
        (".bim", "200", "2,00", "rs2 has the position '2,00'"),
        (".bim", "200", "NaN", "rs2 has the position 'NaN'"),
        (".bim", "200\tA", "200\tA,T", "rs2 has several alleles"),
        (".bim", "1\trs4\t0\t400\tA\tG\n", "", "3 variants"),
    ],
)
def test_sidecar_errors_name_their_location(bed, extension, old, new, message):
    path = bed.with_suffix(extension)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        validate_files([bed])


@pytest.mark.parametrize("extension", [".bim", ".fam"])
def test_an_empty_sidecar_is_rejected(bed, extension):
    bed.with_suffix(extension).write_text("\n")
    with pytest.raises(InputError, match="has no rows"):
        open_genotypes([bed])


def test_a_missing_fam_line_is_detected_although_the_file_size_matches(tmp_path):
    bed = write_genotypes(tmp_path / "a.bed", draw_counts(30, 8))
    fam = bed.with_suffix(".fam")
    fam.write_text("\n".join(fam.read_text().splitlines()[1:]))
    for function in (validate_files, open_genotypes):
        with pytest.raises(InputError, match="more samples than the 7"):
            function([bed])


def test_a_sample_major_bed_is_rejected(bed):
    bed.write_bytes(b"\x6c\x1b\x00" + bed.read_bytes()[3:])
    with pytest.raises(InputError, match="--make-bed"):
        validate_files([bed])


def test_a_compressed_pvar_gives_imputation_quality(pgen):
    infos = ["AF=0.1;ER2=0.2;R2=0.7", "IMP;INFO=5e-1", "R2=.;DR2=0.9;NOTE=two words", "."]
    lines = ["##source=x", "#CHROM POS ID REF ALT FILTER INFO", *(f"1 5 . G A PASS {info}" for info in infos)]
    pgen.with_suffix(".pvar").unlink()
    pgen.with_suffix(".pvar.zst").write_bytes(pa.compress("\n".join(lines).encode(), "zstd", asbytes=True))
    assert_array_equal(open_genotypes([pgen]).variants["info"], [0.7, 0.5, 0.9, np.nan])


def test_psam_columns_are_located_by_name(pgen):
    pgen.with_suffix(".psam").write_text("#FID IID PAT MAT SEX BMI\nf a 0 0 2 1\nf b 0 0 NA 2\ng c 0 0 M 1\n")
    assert open_genotypes([pgen]).samples.to_numpy().tolist() == [["f", "a", 2], ["f", "b", 0], ["g", "c", 1]]


@pytest.mark.parametrize(("extension", "message"), [(".psam", "3 samples"), (".pvar", "4 variants")])
def test_a_truncated_pgen_sidecar_is_rejected(pgen, extension, message):
    path = pgen.with_suffix(extension)
    path.write_text("\n".join(path.read_text().splitlines()[:-1]))
    with pytest.raises(InputError, match=f"has {message}, but"):
        validate_files([pgen])


def test_each_alt_allele_of_a_pgen_is_a_variant(pgen):
    alleles = np.array([[0, 1, 1, 1, 0, 0], [0, 2, 1, 3, -9, -9], [1, 1, 0, 1, 0, 0]], np.int32)
    with pgenlib.PgenWriter(bytes(pgen), 3, 3, allele_ct_limit=4) as writer:
        writer.append_alleles_batch(alleles, allele_cts=np.array([2, 4, 2], np.uint32))
    pgen.with_suffix(".pvar").write_text("#CHROM POS ID REF ALT\n1 1 a G A\n1 2 b G A,C,T\n1 3 c G T\n")
    genotypes, counts = read_all(pgen)
    assert (genotypes.variants["id"] + genotypes.variants["effect_allele"]).tolist() == [
        "aA",
        "bA",
        "bC",
        "bT",
        "cT",
    ]
    assert_array_equal(counts, [[1, 2, 0], [0, 1, np.nan], [1, 0, np.nan], [0, 1, np.nan], [2, 1, 0]])
    assert_array_equal(genotypes.read(np.array([2, 4])).to_dense(), counts[[2, 4]])


def test_a_fixed_width_pgen_is_read(pgen):
    record = bytes([0b11_10_00]) + struct.pack("<3H", 1024, 32768, 65535)
    pgen.write_bytes(struct.pack("<2sBIIB", b"\x6c\x1b", 3, 4, 3, 0x40) + 4 * record)
    assert_array_equal(read_all(pgen)[1], [[1 / 16, 2, np.nan]] * 4)


def test_dosages_are_detected_in_the_second_index_block_of_a_pgen(tmp_path):
    counts = np.zeros((2**16 + 5, 2))
    counts[-2, 1] = 0.25
    path = write_genotypes(tmp_path / "a.pgen", counts)
    assert_allclose(open_genotypes([path]).read(np.arange(2**16, len(counts))).to_dense(), counts[-5:])
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="truncated"):
        validate_files([path])


def test_bed_bytes_follow_the_format(tmp_path):
    write_bed(tmp_path / "a.bed", [Calls.from_counts(np.array([[2, np.nan, 1, 0, 1]]))])
    assert (tmp_path / "a.bed").read_bytes() == bytes([0x6C, 0x1B, 0x01, 0b11_10_01_00, 0b10])


def test_a_bed_file_supports_random_access_and_truncation_is_detected(tmp_path):
    counts, variant_indices = draw_counts(2500, 37), np.r_[0, 2, 3, 100:2400, 2499]
    write_bed(tmp_path / "a.bed", [Calls.from_counts(counts)])
    block = open_bed(tmp_path / "a.bed", 37, 2500).read(variant_indices)
    assert_array_equal(block.to_dense(), counts[variant_indices])
    with pytest.raises(InputError, match="truncated"):
        open_bed(tmp_path / "a.bed", 37, 2501)


def test_comment_lines_before_a_header_are_skipped(pgen):
    for path in (pgen.with_suffix(".psam"), pgen.with_suffix(".pvar")):
        path.write_text("# exported today\n#comment\n" + path.read_text())
    genotypes = open_genotypes([pgen])
    assert genotypes.samples["IID"].tolist() == ["p0", "p1", "p2"]
    assert genotypes.variant_count == 4
