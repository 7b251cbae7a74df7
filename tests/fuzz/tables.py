"""Fuzz the readers of sample tables and ID lists. Any exception other than `InputError` is a defect."""

import gzip
import random
from contextlib import suppress
from pathlib import Path

from prsflow.config.study import Study
from prsflow.core.errors import InputError
from prsflow.io.phenotypes.ids import match_id_list
from prsflow.io.phenotypes.reading import read_phenotypes
from prsflow.io.tables.reading import read_text_table

TOKENS = (
    *[
        "\t",
        ",",
        ";",
        "|",
        '"',
        "'",
        "#",
        "\r",
        "\n",
        ".",
        "-",
        "+",
        "e",
        "%",
        "\x00",
        "\ufeff",
        "\u2028",
        "é",
        "٣",
        "３",
        "−",
    ],
    *(" ", "NA", "-9", "-1", "999", "1e999", "1.300", "1,300", "IID", "#VALUE!", "01/02/03", "9" * 400),
)
TRAITS = {"y": {"type": "quantitative"}, "event": {"type": "survival", "time": "end", "entry": "start"}}


def generate_table(rng: random.Random) -> bytes:
    """Return a valid table after a few mutations of its cells, its characters and its bytes."""
    rows = [["IID", "y", "age", "site", "event", "start", "end"]]
    for index in range(rng.choice([0, 1, 30, 30, 80])):
        values = [f"p{index}", f"{rng.gauss():.3f}", rng.randint(40, 70), rng.choice(["Bern", "Malmö"])]
        rows.append([*map(str, values), str(index % 2), "2010-01-15", f"{rng.randint(2011, 2020)}-03-01"])
    for _ in range(rng.randrange(3)):
        column, token = rng.randrange(7), rng.choice(TOKENS)
        for row in rng.choice([rows[1:], [rng.choice(rows)]]):
            row[column] = token
    text = rng.choice(["\n", "\r\n", "\r"]).join(map(rng.choice("\t,; |").join, rows))
    for _ in range(rng.randrange(3)):
        offset = rng.randrange(rng.choice([40, len(text) + 1]))
        text = text[:offset] + rng.choice(TOKENS) + text[offset + rng.randrange(3) :]
    data = text.encode(rng.choice(["utf-8", "utf-8", "utf-16", "cp1252"]), errors="replace")
    data = gzip.compress(data, mtime=0) if rng.random() < 0.1 else data
    if rng.random() < 0.2:
        offset = rng.randrange(len(data))
        data = data[:offset] + rng.randbytes(2) + data[offset + rng.choice([0, 1, len(data)]) :]
    return data


def run_table_case(rng: random.Random, directory: Path) -> None:
    """Write one table to `directory`, where it remains after a failure, and pass it to every reader."""
    path = directory / "table.txt"
    path.write_bytes(generate_table(rng))
    study = Study(samples=str(path), traits=TRAITS, covariates=["age^2", "age*site"])
    with suppress(InputError):
        read_text_table(path)
    with suppress(InputError):
        match_id_list(path, ["p1", "p2"])
    with suppress(InputError):
        read_phenotypes(study.phenotype_settings, None)
