"""Fuzz the VCF and BGEN parsers. Any exception other than `InputError` is a defect."""

import random
import struct
import zlib
from contextlib import suppress
from pathlib import Path

import pandas as pd

from prsflow.core.errors import InputError
from tests.io.genotypes.files import VCF_HEADER, read_all

TOKENS = [bytes([byte]) for byte in b"\t\n\r:,/|.-+e0129#;= \x00\xff"]
TOKENS += [
    b"",
    b"nan",
    b"na",
    b"1e999",
    b"9" * 40,
    b"0/" * 99,
    b"0," * 999,
    b"<NON_REF>",
    b"END=",
    b"DS",
    b"GP",
]
CELLS = {
    "GT": ["0/1", "1|1", "1", ".", "./."],
    "DS": ["0.5", "1", "."],
    "HDS": ["0.5,1", "1"],
    "DP": ["0", "9"],
}
CELLS["GP"] = ["0,0.5,0.5", "0,1", "0,0,0,0,1,0", "0,30,60"]
SITES = pd.DataFrame(
    {
        "id": "rs1",
        "chromosome": "1",
        "position": [1, 12, 30],
        "effect_allele": "G",
        "other_allele": ["A", "GT", ""],
    }
)


def generate_vcf(rng: random.Random) -> bytes:
    lines = ["#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b c"]
    for position in range(10, 10 * rng.randint(2, 6), 10):
        fields = rng.sample(list(CELLS), rng.randint(1, 3))
        cells = [":".join(rng.choice(CELLS[field]) for field in fields) for _ in range(3)]
        alt = rng.choice(["G", "G", "G", "G", "G,T", "G,<*>", "<NON_REF>"])
        site = f"{rng.choice('11X')} {position} rs1 A {alt} . . R2=0.9;END={position + 5}"
        lines.append(" ".join([site, ":".join(fields), *cells]))
    data = "".join(f"{line}\n" for line in lines).replace(" ", "\t").encode()
    for _ in range(rng.randrange(4)):
        offset = rng.randrange(len(data))
        data = data[:offset] + rng.choice(TOKENS) + data[offset + rng.choice([0, 1, 1, 3, 20]) :]
    return VCF_HEADER.encode() + data


def mutate_bytes(rng: random.Random, data: bytes) -> bytes:
    mutated = bytearray(data)
    for _ in range(rng.choice([0, 0, 1, 2])):
        mutated[rng.randrange(len(data))] = rng.choice([0, 1, 3, 63, 127, 255, rng.randrange(256)])
    return bytes(mutated)


def generate_bgen(rng: random.Random) -> bytes:
    """Return one variant of three samples, mutated both inside and outside of its compressed record."""
    allele_count, bit_depth, compression = (
        rng.choice([2, 2, 3, 40]),
        rng.choice([1, 8, 13, 32]),
        rng.randrange(2),
    )
    ploidies = rng.choice([[2, 2, 2], [1, 2, 130], [0, 3, 2]])
    record = struct.pack("<IHBB", 3, allele_count, min(ploidies), 2) + bytes(
        [*ploidies, rng.randrange(2), bit_depth]
    )
    record = mutate_bytes(rng, record) + rng.randbytes(4 * rng.choice([1, 6, 30, 3000]))
    if compression:
        record = struct.pack("<I", len(record)) + zlib.compress(record)
    ids = struct.pack("<II", 17, 3) + b"\x01\x00a\x01\x00b\x01\x00c"
    header = struct.pack("<4I4sI", 20 + len(ids), 20, 1, 3, b"bgen", 2**31 | 8 | compression)
    site = (
        b"\x01\x00v\x01\x00r\x01\x001"
        + struct.pack("<IH", 5, allele_count)
        + b"\x01\x00\x00\x00A" * allele_count
    )
    return mutate_bytes(rng, header + ids + site + struct.pack("<I", len(record)) + record[:12]) + record[12:]


def run_vcf_case(rng: random.Random, directory: Path) -> None:
    (directory / "a.vcf").write_bytes(generate_vcf(rng))
    (directory / "a.fa").write_text(">1\n" + "A" * 60 + "\n")
    with suppress(InputError):
        read_all(directory / "a.vcf", sites=SITES, fasta=rng.choice([None, str(directory / "a.fa")]))


def run_bgen_case(rng: random.Random, directory: Path) -> None:
    (directory / "a.bgen").write_bytes(generate_bgen(rng))
    with suppress(InputError):
        read_all(directory / "a.bgen")
