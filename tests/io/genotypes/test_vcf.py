import gzip

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from prsflow.core.errors import InputError
from prsflow.io.tables.text import decode_text
from tests.io.genotypes.files import VCF_HEADER, draw_counts, read_all, write_genotypes, write_vcf

IDS = ["007", "NA", "c"]
NAN = np.nan


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("extension", ["vcf", "bcf"])
@pytest.mark.parametrize(
    ("alts", "cells", "expected"),
    [
        ("A", "GT 1|0 ./1 .", [[1, NAN, NAN]]),
        ("A", "GT 1 0/1 0", [[2, 1, 0]]),
        ("A", "GT 1 . 0", [[2, NAN, 0]]),
        ("A", "GT . . .", [[NAN, NAN, NAN]]),
        (".", "GT 0/0 ./. 0/0", [[0, NAN, 0]]),
        ("A", "GT 0|1 0/0/1/1 1/1/1", [[1, 1, 2]]),
        ("A", "DS 0.25 . 2.001", [[0.25, NAN, 2]]),
        ("A", "DS 2.5e-1 nan +.15E+1", [[0.25, NAN, 1.5]]),
        ("A", "DS -0.0 -NaN 1.", [[0, NAN, 1]]),
        ("A", "GT:DS 0/1:0.75 1/1 ./.:0.5", [[0.75, 2, 0.5]]),
        ("A", "GT:DS 0/1 1/1:. 0/0", [[1, 2, 0]]),
        ("A", "GT:DS 1:0.875 .:0.625 ./.:0.625", [[1.75, 1.25, 0.625]]),
        ("A", "GT:DS 0/0:0.125 .:1.5 1/1:2", [[0.125, 1.5, 2]]),
        ("A", "HDS 0.25,0.5 0.75 .", [[0.75, 1.5, NAN]]),
        ("A", "GT:HDS 0|1:0.125,0.75 1|1:. 0|0:0,0", [[0.875, 2, 0]]),
        ("A", "GP 0.25,0.5,0.25 0,0,0 0.25,0.75", [[1, NAN, 1.5]]),
        ("A", "GT:GP 0/0:0,60,90 0/1:3.0103,3.0103,99 1/1:.", [[0, 0.5, 2]]),
        ("A", "GT:DS:GP 0/0:0.25:1,0,0 0/0:.:0.5,0.5,0 0/1:.:.", [[0.25, 0.5, 1]]),
        ("A,C", "GT 1/2 2/2 0/1", [[1, 0, 1], [1, 2, 0]]),
        ("A,C", "GT:DS 1/2:0.75,1.25 2:0.25,0.75 0/1", [[0.75, 0.5, 1], [1.25, 1.5, 0]]),
        ("A,C", "GP 0,0,0,0,1,0 0,0,0.25,0.75,0,0 0,0.5,0.5", [[1, 0.5, 1], [1, 0.75, 1]]),
    ],
)
def test_dosages_follow_the_field_precedence_per_sample(tmp_path, extension, alts, cells, expected):
    genotypes, counts = read_all(
        write_vcf(tmp_path / f"a.{extension}", IDS, [f"1 5 . G {alts} . . . {cells}"])
    )
    assert_allclose(counts, expected, atol=1e-4)
    assert genotypes.samples["IID"].tolist() == IDS


@pytest.mark.parametrize("extension", ["vcf", "bcf"])
def test_imputation_quality_is_parsed_from_info(tmp_path, extension):
    sites = ["A . . R2=0.7", "A,C . . DR2=0.9,0.3", "A,C . . R2=0.8", "A . . ."]
    path = write_vcf(tmp_path / f"a.{extension}", IDS, [f"1 5 . G {site} GT 0/1 0/0 0/0" for site in sites])
    assert_array_equal(read_all(path)[0].variants["info"], [0.7, 0.9, 0.3, 0.8, 0.8, NAN])


def test_a_minimal_header_and_crlf_are_accepted(tmp_path):
    lines = ["##fileformat=VCFv4.2", "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b"]
    lines += ["chr2 5 rs1 g a . LowQual INFO=0.5 GT 0/1 1/1", "chrUn_1 6 rs2 G A . . . GT 0/0 |0|1", ""]
    (tmp_path / "a.vcf").write_bytes("".join(line.replace(" ", "\t") + "\r\n" for line in lines).encode())
    genotypes, counts = read_all(tmp_path / "a.vcf")
    assert genotypes.variants.iloc[0].tolist() == ["2", 5, "rs1", "A", "G", 0.5, 1]
    assert genotypes.samples["IID"].tolist() == ["a", "b"]
    assert_array_equal(counts, [[1, 2], [0, 1]])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("A . . . GT 0/1 0/1", "1:6: the record has 2 sample columns, but the header has 3"),
        ("A . . . GT 0/1 0/1 0/0 0/0", "1:6: the record has 4 sample columns"),
        ("A . . . GT 0/1 0/1 0/0 x", "1:6: the record has 4 sample columns"),
        ("A . . . DS 0 NA 1", "1:6: DS cannot be parsed in 'NA'"),
        ("A . . . DS 0 1.2.3 1", "1:6: DS cannot be parsed in '1.2.3'"),
        ("A . . . DS 0 0,5 1", "1:6: DS has 2 value"),
        ("A . . . GT 0/0 0.5/1 0/0", "1:6: GT cannot be parsed in '0.5/1'"),
        ("A . . . GT 0 0 " + "0/" * 99 + "0", "1:6: GT has more values"),
        ("A .", "record 2 cannot be read"),
        ("A . . . GT 0/1 0/x 0/0", "1:6: GT cannot be parsed in '0/x', of sample 2"),
        ("A . . .", "1:6: the record has none of the fields"),
        ("A . . . GT 0/1 0/2 0/0", "1:6: GT refers to allele 2"),
        ("A . . . DS 0 -9 1", "1:6: DS is -9"),
        ("A . . . GT:DS 1:1.9 0/1:1 0:0", "1:6: DS is 1.9"),
        ("A . . . HDS 0,0 0,1.5 1,1", "1:6: HDS is 1.5"),
        ("A,C . . . DS 0 1 1", "1:6: DS has 1 value"),
        ("A . . . DP 3 4 5", "1:6: the record has none of the fields"),
    ],
)
def test_an_invalid_record_error_names_its_locus(tmp_path, record, message):
    path = write_vcf(tmp_path / "a.vcf", IDS, ["1 5 . G A . . . GT 0/0 0/0 0/1", f"1 6 . G {record}"])
    with pytest.raises(InputError, match=message):
        read_all(path)


def test_undeclared_dosages_are_read(tmp_path):
    path = write_vcf(tmp_path / "a.vcf", IDS, ["1 5 . G A . . . DS 0 0.5 1"])
    path.write_text(path.read_text().replace("ID=DS", "ID=XX"))
    assert_array_equal(read_all(path)[1], [[0, 0.5, 1]])


def test_concatenated_files_with_two_headers_are_rejected(tmp_path):
    path = write_vcf(tmp_path / "a.vcf", IDS, ["1 5 . G A . . . GT 0/0 0/0 0/1"])
    path.write_text(path.read_text() + "\n".join(path.read_text().splitlines()[-2:]) + "\n")
    with pytest.raises(InputError, match="record 2 cannot be read"):
        read_all(path)


def draw_record(random, position, sample_count):
    alts = random.choice([1, 1, 2, 11])
    fields = ["GT", *random.permutation(["DS", "GP"])[: random.integers(3)]]

    def format_values(values):
        return ",".join(format(value, random.choice([".3f", "g", ".2e"])) for value in values)

    def draw_cell():
        alleles = random.choice([".", *map(str, range(alts + 1))], random.choice([1, 2, 2]))
        values_by_field = {
            "GT": random.choice(["/", "|"]).join(alleles),
            "DS": format_values(random.random(alts)),
            "GP": format_values(random.dirichlet(np.ones((alts + 1) * (alts + 2) // 2))),
        }
        values = ["." if random.random() < 0.1 else values_by_field[field] for field in fields]
        return ":".join(values[: random.integers(1, 6)])

    site = f"1 {position} . G {','.join('A' * n for n in range(1, alts + 1))} . . . {':'.join(fields)}"
    return " ".join([site, *(draw_cell() for _ in range(sample_count))])


@pytest.mark.parametrize("variant_filter", [None, lambda table, _: table.index % 7 == 3])
def test_text_is_parsed_as_htslib_parses_it(tmp_path, variant_filter):
    random, ids = np.random.default_rng(4), list("abcdefghi")
    records = [draw_record(random, position, len(ids)) for position in range(1, 150)]
    text, binary = (
        read_all(write_vcf(tmp_path / name, ids, records), variant_filter=variant_filter, threads=2)
        for name in ("a.vcf", "a.bcf")
    )
    assert text[0].variants.equals(binary[0].variants)
    assert_allclose(text[1], binary[1], atol=1e-4)


def test_bcf_is_detected_by_content(tmp_path):
    counts = draw_counts(5, 9)
    path = write_genotypes(tmp_path / "a.bcf", counts).rename(tmp_path / "a.vcf.gz")
    assert_array_equal(read_all(path)[1], counts)


def test_files_without_samples_or_variants_are_rejected(tmp_path):
    with pytest.raises(InputError, match="no variants"):
        read_all(write_vcf(tmp_path / "a.vcf", IDS, []))
    (tmp_path / "a.vcf").write_text(VCF_HEADER + "#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n")
    with pytest.raises(InputError, match="no samples"):
        read_all(tmp_path / "a.vcf")


@pytest.mark.parametrize("threads", [1, 2])
def test_plain_gzip_is_read_and_truncation_is_detected(tmp_path, threads):
    counts, path = draw_counts(300, 100), tmp_path / "a.vcf.gz"
    content = gzip.compress(write_genotypes(tmp_path / "a.vcf", counts).read_bytes())
    path.write_bytes(content)
    assert_array_equal(read_all(path, threads=threads)[1], counts)
    path.write_bytes(content[:-500])
    with pytest.raises(InputError, match="truncated"):
        read_all(path, threads=threads)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("extension", ["vcf.gz", "bcf"])
def test_corruption_is_not_treated_as_end_of_file(tmp_path, extension, threads):
    path = write_genotypes(tmp_path / f"a.{extension}", draw_counts(600, 100))
    data = bytearray(path.read_bytes())
    data[-1000:-990] = bytes(10)
    path.write_bytes(data)
    with pytest.raises(InputError, match="cannot be read"):
        read_all(path, threads=threads)


@pytest.mark.parametrize("extension", ["vcf", "bcf"])
def test_a_haploid_dosage_is_doubled_wherever_the_file_shows_ploidy(tmp_path, extension):
    cells = ["HDS 1 1,0", "GP 0,1 0,1,0", "GT:DS 1:1 0|1:1", "HDS:DS 1:1 1,0:1", "GP:DS 0,1:1 0,1,0:1"]
    cells += ["GT:DS .:1 0/1:1", "GT:DS ./.:1 0/1:1", "GT:DS 1:1 .:1", "DS 1 1"]
    records = ["X 60001 . A G . . . DS 1 1", *(f"X 5000000 . A G . . . {cell}" for cell in cells)]
    genotypes, counts = read_all(write_vcf(tmp_path / f"a.{extension}", ["male", "female"], records))
    assert_array_equal(counts, [[1, 1]] + [[2, 1]] * len(cells))  # The first site is pseudo-autosomal.
    assert genotypes.samples["sex"].tolist() == [1, 2]


@pytest.mark.parametrize(("cells", "expected"), [("1 1 0", [2, 1, 0]), ("2 1 1", [2, 1, 1])])
def test_the_sex_in_another_file_scales_dosages_on_x(tmp_path, cells, expected):
    bed = write_genotypes(tmp_path / "a.bed", draw_counts(1, 3), "abc")
    (tmp_path / "a.fam").write_text("c c 0 0 1 -9\nb b 0 0 2 -9\na a 0 0 1 -9\n")
    path = write_vcf(tmp_path / "x.vcf", list("abc"), [f"X 5000000 . A G . . . DS {cells}"])
    assert_array_equal(read_all(path, bed)[1][0], expected)


@pytest.mark.parametrize(("variant_count", "ploidies"), [(600, [1, 2] * 5), (1, [1] * 90), (600, [2] * 10)])
def test_the_scale_of_x_dosages_is_inferred_from_the_absence_of_homozygotes(
    tmp_path, variant_count, ploidies
):
    counts = np.random.default_rng(0).binomial(ploidies, 0.5, (variant_count, len(ploidies)))
    records = [f"X 5000000 . A G . . . DS {' '.join(map(str, row))}" for row in counts]
    path = write_vcf(tmp_path / "a.vcf", [f"p{index}" for index in range(len(ploidies))], records)
    assert_array_equal(read_all(path)[1], counts * 2 / ploidies)


@pytest.mark.parametrize("extension", ["vcf", "bcf"])
def test_a_sample_name_that_is_not_utf8_is_decoded_as_in_tables(tmp_path, extension):
    path = write_vcf(tmp_path / f"a.{extension}", ["M_ller", "b"], ["1 5 . G A . . . GT 0/1 0/0"])
    data = gzip.decompress(path.read_bytes()) if extension == "bcf" else path.read_bytes()
    path.write_bytes(data.replace(b"M_ller", b"M\xfcller"))
    genotypes, counts = read_all(path)
    assert genotypes.samples["IID"].tolist() == decode_text(b"M\xfcller\nb").split()
    assert_array_equal(counts, [[1, 0]])


def test_x_dosages_of_undetermined_ploidy_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"DS on X does not show.*Export GT"):
        read_all(write_vcf(tmp_path / "a.vcf", IDS, ["X 5000000 . A G . . . DS 1 2 0"]))
