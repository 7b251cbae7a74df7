import gzip
import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from prsflow.core.errors import InputError
from prsflow.domain.settings import DEFAULT_GENOTYPE_OPTIONS
from prsflow.harmonization.inputs import create_variant_filter
from prsflow.io.genotypes import bgzf, vcf_text
from prsflow.io.genotypes.cache import TranscodeRequest
from prsflow.io.genotypes.opening import transcode_file
from prsflow.io.genotypes.vcf_records import encode_alleles
from prsflow.io.scoring_files.catalog import ScoringFileInput
from tests.io.genotypes.files import draw_counts, read_all, write_genotypes, write_vcf


def compress_blocks(data, block_size):
    blocks = []
    for start in range(0, len(data), block_size):
        text = data[start : start + block_size]
        body = zlib.compress(text, wbits=-15) + struct.pack("<II", zlib.crc32(text), len(text))
        blocks += [bgzf.EOF_BLOCK[:16], struct.pack("<H", len(body) + 17), body]
    return b"".join(blocks) + bgzf.EOF_BLOCK


COMPRESSORS = {
    "plain": lambda data: data,
    "gzip": gzip.compress,
    "gzip without a final newline": lambda data: gzip.compress(data[:-1]),
    "blocks": lambda data: compress_blocks(data, 1000),
    "blocks shorter than a line": lambda data: compress_blocks(data, 37),
    "blocks of one byte": lambda data: compress_blocks(data, 1),
    "blocks without a final newline": lambda data: compress_blocks(data[:-1], 300),
    "blocks, then gzip": lambda data: (
        compress_blocks(data[:2000], 300) + gzip.compress(data[2000:]) + bgzf.EOF_BLOCK
    ),
}


@pytest.fixture
def reread_offsets(monkeypatch):
    """Use chunks of one block or 500 bytes, and record the lines that are read a second time."""
    offsets, iter_lines_at = [], bgzf.TextFile.iter_lines_at

    def record_offsets(self, line_offsets):
        offsets.extend(line_offsets)
        return iter_lines_at(self, line_offsets)

    monkeypatch.setattr(vcf_text, "_MAX_CHUNK_BYTES", 500)
    monkeypatch.setattr(bgzf.TextFile, "iter_lines_at", record_offsets)
    return offsets


@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_chunk_boundaries_and_threads_change_nothing(tmp_path, reread_offsets, compressor):
    counts, path = draw_counts(12, 53, dosages=True), tmp_path / "a.vcf.gz"
    path.write_bytes(COMPRESSORS[compressor](write_genotypes(tmp_path / "a.vcf", counts).read_bytes()))
    assert_allclose(read_all(path, threads=2)[1], counts, atol=1e-4)
    assert not reread_offsets
    for threads in (1, 3):
        transcode_file(path, tmp_path / f"{threads}.cache", threads)
    assert (tmp_path / "1.cache").read_bytes() == (tmp_path / "3.cache").read_bytes()
    selected_counts = read_all(path, variant_filter=lambda table, _: table.index % 3 > 0)[1]
    assert_allclose(selected_counts, counts[np.arange(12) % 3 > 0], atol=1e-4)
    assert len(reread_offsets) == 8


@pytest.mark.parametrize("compress", [gzip.compress, lambda data: compress_blocks(data, 65_000)])
def test_lines_are_read_again_across_buffers_and_blocks(tmp_path, compress):
    counts, path = draw_counts(400, 500), tmp_path / "a.vcf.gz"
    path.write_bytes(compress(write_genotypes(tmp_path / "a.vcf", counts).read_bytes()))
    mask = np.random.default_rng(0).random(400) < np.repeat([0.02, 0.8, 0.1, 0.02], 100)
    assert_array_equal(read_all(path, variant_filter=lambda *_: mask)[1], counts[mask])


def test_only_scored_records_are_parsed_and_only_an_id_alias_is_read_again(
    tmp_path, reread_offsets, monkeypatch
):
    sites = ["100 rs1 G A", "200 rs2 G A", "300 rs3 G A,C", "400 rs4 G A", "500 rs9;rs5 G A"]
    records = [f"1 {site} . . . GT" + " 0/0 0/1 1/1" * 20 for site in sites]
    path = write_vcf(tmp_path / "a.vcf", [f"p{index}" for index in range(60)], records)
    weights = tmp_path / "weights.tsv"
    weights.write_text(
        "rsID chr_name chr_position effect_allele effect_weight\nrs1 1 7 A 1\nrs8 1 300 A 1\nrs5 1 8 A 1\n"
    )
    line_counts, decode_lines = [], vcf_text.decode_biallelic_lines
    monkeypatch.setattr(
        vcf_text,
        "decode_biallelic_lines",
        lambda text, bounds, *rest: line_counts.append(len(bounds)) or decode_lines(text, bounds, *rest),
    )
    inputs = [ScoringFileInput(path=str(weights), columns={}, min_coverage=0)]
    genotypes, counts = read_all(path, variant_filter=create_variant_filter(scoring_files=inputs))
    assert genotypes.variants["position"].tolist() == [100, 300, 300, 500]
    assert_array_equal(counts.sum(axis=1), [60, 60, 0, 60])
    assert (sum(line_counts), len(reread_offsets)) == (2, 1)


@pytest.mark.parametrize("line", [b"1\t5", b"1\t5\t.\tG\tA\t.\t.\t.\tGT\t" + b"0" * 9000])
@pytest.mark.parametrize("compressor", ["plain", "blocks shorter than a line"])
def test_a_short_or_overlong_line_is_numbered_across_chunks(
    tmp_path, reread_offsets, monkeypatch, compressor, line
):
    monkeypatch.setattr(vcf_text, "MAX_LINE_BYTES", 0)
    path = write_genotypes(tmp_path / "a.vcf", draw_counts(40, 3))
    path.write_bytes(COMPRESSORS[compressor](path.read_bytes() + b"\n \r\n" + line + b"\n"))
    with pytest.raises(InputError, match="record 41 cannot be read"):
        read_all(path, threads=2)


def test_a_flipped_bit_in_any_part_of_a_block_is_reported_or_harmless(tmp_path, reread_offsets):
    counts, path = draw_counts(30, 50), tmp_path / "a.vcf.gz"
    text = write_genotypes(tmp_path / "a.vcf", counts).read_bytes()
    data, start = compress_blocks(text, 2000), len(compress_blocks(text[:4000], 2000)) - len(bgzf.EOF_BLOCK)
    error_count = 0
    for offset in range(start - 12, start + 24):
        path.write_bytes(data[:offset] + bytes([data[offset] ^ 4]) + data[offset + 1 :])
        try:
            assert_array_equal(read_all(path)[1], counts)
        except InputError:
            error_count += 1
    assert error_count > 15


CELLS = {
    "GT": ["0/0", "0|1", "1/0", "1|1", "./.", "./1", "1|.", "0", "1", "."],
    "DS": ["0", "0.5", "0.123", "1", ".", "1e-2", "nan", "0.999"],
    "GP": ["0,0.5,0.5", "0,1", "."],
    "HDS": ["0.5,1", "1", "."],
    "DP": ["0", "9"],
}
FORMATS = [
    "GT",
    "GT",
    "GT",
    "DS",
    "GT:DS",
    "GT:DP",
    "GT:DP:DS",
    "DS:GT",
    "GT:DS:GP",
    "GT:HDS:DS",
    "DP:DS",
    "GT:GP",
]
MUTATIONS = [*"\t:,/|.-+e0129x \r", "", "1.5", "2.01", "/1", "\t0/1"]


def draw_line(random, sample_count):
    keys, max_index = random.choice(FORMATS), random.choice([4, 7, 10])
    cells = [
        ":".join([random.choice(CELLS[key][:max_index]) for key in keys.split(":")][: random.integers(1, 30)])
        for _ in range(sample_count)
    ]
    text = "\t".join(cells)
    if random.random() < 0.5:
        offset = random.integers(len(text))
        text = text[:offset] + random.choice(MUTATIONS) + text[offset + random.integers(2) :]
    alt = random.choice(["A"] * 9 + ["at", ".", "<*>", "A,C"])
    return f"1\t5\t.\tG\t{alt}\t.\t.\t.\t{keys}\t{text}\n".encode()


@pytest.mark.parametrize("missing_calls", [None, "reference"])
@pytest.mark.parametrize("sample_count", [1, 3, 41])
def test_the_fast_path_equals_the_general_path_and_accepts_no_invalid_line(
    tmp_path, sample_count, missing_calls
):
    random = np.random.default_rng(sample_count)
    lines = [draw_line(random, sample_count) for _ in range(800)]
    text = np.frombuffer(b"".join([b"\n", *lines]), np.uint8)
    bounds = vcf_text.split_lines(text, np.flatnonzero(text == ord("\n")))
    values = np.empty((len(lines), sample_count), np.uint16)
    statuses = vcf_text.decode_biallelic_lines(text, bounds, missing_calls == "reference", values)
    options = DEFAULT_GENOTYPE_OPTIONS.model_copy(update={"missing_calls": missing_calls})
    request = TranscodeRequest(tmp_path, sample_count, 1, options, None, None, list, np.zeros(0, int))
    decoded_indices = np.flatnonzero(statuses)
    assert len(decoded_indices) > 200
    for index, actual in zip(
        decoded_indices, request.encode_records(values[: len(decoded_indices)]), strict=True
    ):
        # Unless the status says so, the result does not depend on the samples' ploidies.
        for ploidies in [0] if statuses[index] == vcf_text.DECODED_AS_DIPLOID else [0, 1]:
            (expected,) = encode_alleles(
                request, vcf_text._TextRecord(lines[index], sample_count), [(1, ploidies)]
            )
            assert bytes(actual.data) == bytes(expected.data), lines[index]
