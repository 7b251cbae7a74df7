import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prsflow.io.tables import writing
from prsflow.io.tables.cells import parse_numbers
from prsflow.io.tables.reading import read_text_table
from prsflow.io.tables.writing import write_table


def test_every_column_dtype_is_formatted(tmp_path):
    frame = pd.DataFrame(
        {
            "x": [1 / 3, np.nan, -0.0],
            "n": pd.array([1, None, 3], dtype="Int64"),
            "flag": [True, False, True],
            "level": pd.Categorical(["a", None, "b"]),
            "mixed": [1, "a", None],
        }
    )
    write_table(frame, tmp_path / "new" / "a.tsv", preamble="#a=b", digits=4, missing="#NA")
    assert (tmp_path / "new" / "a.tsv").read_text().splitlines() == [
        "#a=b",
        "x\tn\tflag\tlevel\tmixed",
        "0.3333\t1\ttrue\ta\t1",
        "#NA\t#NA\tfalse\t#NA\ta",
        "0\t3\ttrue\tb\t#NA",
    ]


@pytest.mark.parametrize("digits", [3, 6, 10, 17])
def test_floats_are_rounded_as_printf_rounds_them(tmp_path, digits):
    rng = np.random.default_rng(digits)
    values = rng.normal(size=3000) * 10.0 ** rng.integers(-310, 2, 3000)
    write_table(pd.DataFrame({"x": values}), tmp_path / "a.tsv", digits=digits)
    written = [float(cell) for cell in (tmp_path / "a.tsv").read_text().split()[1:]]
    assert written == [float(f"{value:.{digits}g}") for value in values]


def test_integer_part_is_never_rounded(tmp_path):
    write_table(pd.DataFrame({"position": [248956421.0]}), tmp_path / "a.tsv", digits=4)
    assert (tmp_path / "a.tsv").read_text() == "position\n248956421\n"


def test_gzip_bytes_depend_on_neither_threads_nor_name_nor_time(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "CHUNK_CELLS", 1)
    frame = pd.DataFrame({"x": np.arange(9000) / 7, "id": [f"p{row}" for row in range(9000)]})
    for name, threads in (("a.tsv.gz", 1), ("b.tsv.gz", 3), ("c.tsv", 1)):
        write_table(frame, tmp_path / name, threads=threads)
    compressed = (tmp_path / "a.tsv.gz").read_bytes()
    assert compressed == (tmp_path / "b.tsv.gz").read_bytes()
    assert compressed[4:8] == bytes(4)
    assert gzip.decompress(compressed) == (tmp_path / "c.tsv").read_bytes()
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "a.tsv.gz", sep="\t"), frame)


def test_formulas_are_escaped_and_round_trip(tmp_path):
    texts = ["=1+1", "@x", "+a", "-a", "'=b", "-5", "-", "a\tb", 'say "x"', "$(x)", "<b>", "007"]
    frame = pd.DataFrame({"=name": texts, "row": [str(row) for row in range(len(texts))]})
    write_table(frame, tmp_path / "a.tsv")
    raw_cells = pd.read_csv(tmp_path / "a.tsv", sep="\t", dtype=str)["'=name"]
    assert list(raw_cells) == ["'" + text for text in texts[:5]] + texts[5:]
    assert read_text_table(tmp_path / "a.tsv").to_dict("list") == frame.to_dict("list")


def test_table_with_no_rows_has_its_header(tmp_path):
    write_table(pd.DataFrame(columns=["a", "b"]), tmp_path / "a.tsv")
    assert (tmp_path / "a.tsv").read_text() == "a\tb\n"


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.text("ab é=+'\",;\t0").map(str.strip), st.floats(-1e90, 1e90)), min_size=1))
def test_text_and_floats_round_trip(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "round_trip.tsv"
    frame = pd.DataFrame(rows, columns=["label", "value"])
    write_table(frame, path, digits=17)
    table = read_text_table(path)
    assert list(table["label"]) == list(frame["label"])
    assert list(parse_numbers(table["value"], "", ".")) == list(frame["value"])
