import csv
import gzip

import numpy as np
import openpyxl
import pyarrow as pa
import pytest

from prsflow.core import limits
from prsflow.core.errors import InputError
from prsflow.io.tables import reading, streams
from prsflow.io.tables.cells import parse_numbers
from prsflow.io.tables.dialect import detect_dialect
from prsflow.io.tables.reading import read_columns, read_text_table
from prsflow.io.tables.text import normalize_column_name

CLEAN = "IID\tage\theight\n007\t54\t1.5\n1e5\t61\t1.75\nNA\t47\t1.62\n"
EXPECTED = {"IID": ["007", "1e5", "NA"], "age": ["54", "61", "47"], "height": [1.5, 1.75, 1.62]}
COMMAS = CLEAN.replace("\t", ",")
FORMAT_VARIANTS = {
    "tabs": CLEAN,
    "commas": COMMAS,
    "commas and spaces": CLEAN.replace("\t", ", "),
    "semicolons and decimal commas": CLEAN.replace("\t", ";").replace(".", ","),
    "spaces and decimal commas": CLEAN.replace("\t", " ").replace(".", ","),
    "padded": "  " + CLEAN.replace("\t", "    ").replace("\n", " \n  "),
    "spaces in the header only": CLEAN.replace("\t", " ", 2),
    "BOM": "\ufeff" + COMMAS,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank rows": "\n" + COMMAS.replace("\n", "\n\n,,\n"),
    "title": "My cohort table\n\n" + CLEAN,
    "padded title": "Cohort,,\n,,\n" + COMMAS,
    "comments": "##a\n#key=value\n" + CLEAN + "# the end\n",
    "rows end in a separator": COMMAS.replace("\n", ",\n").replace("height,", "height"),
    "header ends in a separator": COMMAS.replace("height", "height,"),
    "header repeated": CLEAN.replace("1e5", "IID\tage\theight\n1e5"),
    "R row names": '"IID" "age" "height"\n"1" "007" 54 1.5\n"2" "1e5" 61 1.75\n"3" "NA" 47 1.62\n',
}


def read_content(tmp_path, content, name="table.txt"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_text_table(path).to_dict("list")


@pytest.mark.parametrize("variant", FORMAT_VARIANTS)
@pytest.mark.parametrize("block_bytes", [7, 2**20])
def test_every_format_variant_reads_as_the_clean_file(tmp_path, monkeypatch, variant, block_bytes):
    monkeypatch.setattr(reading, "BLOCK_BYTES", block_bytes)
    table = read_content(tmp_path, FORMAT_VARIANTS[variant])
    assert {**table, "height": list(parse_numbers(table["height"], ""))} == EXPECTED


@pytest.mark.parametrize("compress", [gzip.compress, lambda data: pa.compress(data, "zstd", asbytes=True)])
def test_compression_is_detected_from_content_and_truncation_is_rejected(tmp_path, compress):
    assert read_content(
        tmp_path, compress(CLEAN[:20].encode()) + compress(CLEAN[20:].encode())
    ) == read_content(tmp_path, CLEAN)
    with pytest.raises(InputError, match="truncated"):
        read_content(tmp_path, compress(CLEAN.encode())[:-9])


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_quoted_cells_span_block_boundaries(tmp_path, monkeypatch, separator):
    rng = np.random.default_rng(1)
    characters = list('ab,;\t"\n é')
    cells = ["x" + "".join(rng.choice(characters, 5)) + "y" if row > 70 else "x" for row in range(300)]
    path = tmp_path / "table.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "text"), *enumerate(cells)])
    monkeypatch.setattr(reading, "BLOCK_BYTES", 97)
    assert list(read_text_table(path)["text"]) == cells


def test_workbook_skips_a_cover_sheet_and_preserves_integers(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Exported in May"])
    sheet = workbook.create_sheet("data")
    for row in (["Cohort"], [], ["IID", "case", "x"], [1001, True, 0.25], ["007", False, None]):
        sheet.append(row)
    workbook.save(tmp_path / "book.xlsx")
    table = read_text_table(tmp_path / "book.xlsx").to_dict("list")
    assert table == {"IID": ["1001", "007"], "case": ["True", "False"], "x": ["0.25", ""]}


def test_dialect_has_the_preamble_and_a_header_that_starts_with_a_hash(tmp_path):
    (tmp_path / "a").write_text("##format\n#build=38\n#CHROM\tPOS\n1\t5\n")
    dialect = detect_dialect(tmp_path / "a")
    assert (dialect.column_names, dialect.preamble) == (("#CHROM", "POS"), ("##format", "#build=38"))


def test_expected_name_distinguishes_the_header_from_a_title(tmp_path):
    (tmp_path / "a").write_text("My cohort\nIID age\na 1\n")
    assert detect_dialect(tmp_path / "a", lambda name: name == "IID").column_names == ("IID", "age")


def test_table_without_a_header_keeps_its_first_row(tmp_path):
    (tmp_path / "a").write_text("rs1 A 0.5\nrs2 C 0.1\n")
    dialect = detect_dialect(tmp_path / "a").with_column_names(["id", "allele", "weight"])
    assert read_columns(tmp_path / "a", dialect, ["id"])["id"].to_pylist() == ["rs1", "rs2"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (CLEAN + "x\t5\n", "line 5: the header has 3 cells and this row has 2"),
        (COMMAS.replace("1.75", "1,75"), "line 3: the header has 3 cells and this row has 4"),
        (COMMAS.replace(".", ","), "line 2: the header has 3 cells and this row has 4"),
        (COMMAS.replace("1.75", '"1.75'), "line 3: a quotation mark"),
        (CLEAN.replace("age", "IID"), "2 columns named 'IID'"),
        (b"\x6c\x1b\x01\x00\xff", "not a text table"),
    ],
)
def test_malformed_table_is_rejected_with_its_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_content(tmp_path, content)


def test_missing_file_directory_and_invalid_workbook_are_rejected(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        detect_dialect(tmp_path / "absent")
    with pytest.raises(InputError, match="is a directory"):
        detect_dialect(tmp_path)
    with pytest.raises(InputError, match="as a workbook"):
        read_content(tmp_path, CLEAN, "table.xlsx")


@pytest.mark.parametrize("rows_before", [0, 100])
def test_line_past_the_limit_is_rejected(tmp_path, monkeypatch, rows_before):
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 500)
    monkeypatch.setattr(reading, "BLOCK_BYTES", 100)
    with pytest.raises(InputError, match="line longer than the limit"):
        read_content(tmp_path, "a,b\n" + "1,2\n" * rows_before + "x" * 1000 + ",2\n")


def test_decompressed_size_past_the_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DECOMPRESSED_BYTES", 1000)
    with pytest.raises(InputError, match="decompresses to more"):
        read_content(tmp_path, gzip.compress(b"a,b\n" + b"1,2\n" * 1000))


def test_number_notations_are_parsed():
    numbers = parse_numbers(["1,5", "-2,5E-3", "−4", "+1", "", "NA", "#NA", "n/a", ".", "NaN"], "")
    np.testing.assert_array_equal(numbers, [1.5, -0.0025, -4, 1, *[np.nan] * 6])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "l.5"], "here: 'l.5' is not a number"),
        (["1,234", "987"], "decimals or thousands"),
        (["1,5", "2.5"], "one decimal mark"),
    ],
)
def test_invalid_or_ambiguous_number_is_reported(cells, message):
    with pytest.raises(InputError, match=message):
        parse_numbers(cells, "here")


@pytest.mark.parametrize(
    ("name", "expected", "expected_alphanumeric"),
    [
        ("#Chrom", "chrom", "chrom"),
        ("P-value", "p_value", "p_value"),
        ("log(OR)_SE", "log(or)_se", "log_or_se"),
        ("CD4+", "cd4+", "cd4"),
    ],
)
def test_column_name_normalization(name, expected, expected_alphanumeric):
    assert normalize_column_name(name) == expected
    assert normalize_column_name(name, alphanumeric=True) == expected_alphanumeric


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_encodings_are_equivalent(tmp_path, monkeypatch, encoding, compress):
    monkeypatch.setattr(reading, "BLOCK_BYTES", 64)
    towns = ["Bern"] * 80 + ["Malmö", "Genève", "L’Aquila"]
    text = "Größe\ttown\r\n" + "".join(f"1\t{town}\r\n" for town in towns)
    assert read_content(tmp_path, compress(text.encode(encoding))) == {"Größe": ["1"] * 83, "town": towns}


@pytest.mark.parametrize(
    ("cells", "table_mark", "expected"),
    [
        (["1.300", "502"], ",", [1300, 502]),
        (["1.300", "502"], ".", [1.3, 502]),
        (["1,300", "502"], ".", [1300, 502]),
        (["1,300", "502"], ",", [1.3, 502]),
        (["1.300", "2.125"], None, [1.3, 2.125]),
        (["1.300", "0.125", "502"], ",", [1.3, 0.125, 502]),
        (["1.300,5", "2,25"], None, [1300.5, 2.25]),
        (["1,300.5", "-2.25"], None, [1300.5, -2.25]),
        (["1.300.000", "1.200"], None, [1_300_000, 1200]),
        (["1 300,5", "1\u202f200", "1'100"], None, [1300.5, 1200, 1100]),
    ],
)
def test_thousands_separators(cells, table_mark, expected):
    assert list(parse_numbers(cells, "", table_mark)) == expected


@pytest.mark.parametrize("cells", [["1.300", "502"], ["0.567", "1,234"], ["1.30.0"], ["12 34"]])
def test_ambiguous_thousands_separator_is_rejected(cells):
    with pytest.raises(InputError, match=r"thousands|not a number"):
        parse_numbers(cells, "")


@pytest.mark.parametrize("limit", ["MAX_TABLE_ROWS", "MAX_TABLE_BYTES", "MAX_COLUMN_BYTES"])
def test_oversized_table_is_rejected_before_its_end_is_read(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(reading, limit, 100)
    monkeypatch.setattr(reading, "BLOCK_BYTES", 100)
    with pytest.raises(InputError, match="exceeds the limit"):
        read_content(tmp_path, "a,b\n" + "1,2\n" * 1000 + "malformed\n")


def test_oversized_text_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "MAX_TEXT_BYTES", 10)
    with pytest.raises(InputError, match="exceeds 10 bytes"):
        read_content(tmp_path, CLEAN.encode("utf-16"))


def test_workbook_with_a_distant_cell_is_rejected_before_allocation(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["XFD1048576"] = "IID", 1
    workbook.save(tmp_path / "book.xlsx")
    with pytest.raises(InputError, match="spans more than"):
        read_text_table(tmp_path / "book.xlsx")
