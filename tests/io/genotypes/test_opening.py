import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

from prsflow.core.errors import InputError
from prsflow.domain.weights import Weights
from prsflow.io.genotypes.opening import (
    open_genotypes,
    open_with_temporary_cache,
    read_samples,
    transcode_file,
    validate_files,
)
from prsflow.scoring.scores import compute_scores
from tests.io.genotypes.files import draw_counts, read_all, write_genotypes, write_vcf

FORMATS = ["bed", "pgen", "bgen", "vcf", "vcf.gz", "bcf"]
TOLERANCE = 6e-5


@pytest.mark.parametrize("sample_count", [1, 33, 203])
@pytest.mark.parametrize("extension", FORMATS)
def test_every_format_gives_the_same_calls(tmp_path, extension, sample_count):
    counts = draw_counts(20, sample_count)
    path = write_genotypes(tmp_path / f"a b [1] {{x}}:y.{extension}", counts)
    genotypes, actual = read_all(path)
    assert_array_equal(actual, counts)
    assert not genotypes.reader.has_dosages
    assert genotypes.variants.iloc[1, :5].tolist() == ["1", 200, "rs2", "A", "G"]
    pd.testing.assert_frame_equal(read_samples([path]), genotypes.samples)


@pytest.mark.parametrize("extension", FORMATS[1:])
def test_every_format_gives_the_same_dosages_and_scores(tmp_path, extension):
    counts, effects = draw_counts(70, 203, dosages=True), np.random.default_rng(1).normal(size=70)
    weights = Weights.from_effects(np.arange(70), effects, np.full(70, np.nan))
    with open_with_temporary_cache(
        [str(write_genotypes(tmp_path / f"a.{extension}", counts))], 2
    ) as genotypes:
        scores = compute_scores(genotypes, [weights], 2)[:, 0]
        copy = pickle.loads(pickle.dumps(genotypes))
        for variant_indices in (np.arange(70), np.array([3, 4, 50]), np.arange(0)):
            assert_allclose(copy.read(variant_indices).to_dense(), counts[variant_indices], atol=TOLERANCE)
    imputed = np.where(np.isnan(counts), np.nanmean(counts, axis=1, keepdims=True), counts)
    assert_allclose(scores, effects @ imputed, atol=5e-4)


def test_mixed_formats_are_concatenated_in_the_first_files_sample_order(tmp_path):
    random = np.random.default_rng(2)
    file_counts = [draw_counts(9, 41, seed, dosages=seed % 2) for seed in range(len(FORMATS))]
    paths = []
    for index, (extension, counts) in enumerate(zip(FORMATS, file_counts, strict=True)):
        order = random.permutation(41) if index else np.arange(41)
        ids = [f"p{sample_index}" for sample_index in order]
        paths.append(
            write_genotypes(
                tmp_path / f"{index}.{extension}", counts[:, order], ids, variant_offset=9 * index
            )
        )
    with open_with_temporary_cache(list(map(str, paths)), 1) as genotypes:
        assert genotypes.variants["id"].tolist() == [f"rs{index}" for index in range(1, 55)]
        for size in (0, 1, 2, 20, 54):
            variant_indices = np.sort(random.choice(54, size, replace=False))
            block = genotypes.read(variant_indices)
            assert_allclose(block.to_dense(), np.concatenate(file_counts)[variant_indices], atol=TOLERANCE)
            assert type(block).__name__ == "Dosages"


def test_families_come_from_the_file_that_declares_them(tmp_path):
    counts, ids = draw_counts(6, 4), ["a", "b", "c", "d"]
    paths = [
        write_genotypes(tmp_path / "1.vcf", counts[:3], ids),
        write_genotypes(tmp_path / "2.bed", counts[3:], ids),
    ]
    (tmp_path / "2.fam").write_text("x d 0 0 1 -9\nx a 0 0 1 -9\ny b 0 0 1 -9\nz c 0 0 1 -9\n")
    assert read_samples(paths)["FID"].tolist() == ["x", "y", "z", "x"]
    no_families_path = write_genotypes(tmp_path / "3.bed", counts[:3], ids)
    (tmp_path / "3.fam").write_text("-9 a 0 0 1 -9\n-9 b 0 0 1 -9\n-9 c 0 0 1 -9\nq d 0 0 1 -9\n")
    assert read_samples([no_families_path, paths[1]])["FID"].tolist() == ["x", "y", "z", "x"]


def test_calls_are_reordered_too(tmp_path):
    counts, ids = draw_counts(6, 37), [f"p{index}" for index in range(37)]
    write_genotypes(tmp_path / "chr1.bed", counts[:3], ids)
    write_genotypes(tmp_path / "chr2.bed", counts[3:, ::-1], ids[::-1], variant_offset=3)
    assert_array_equal(read_all(tmp_path / "chr{chrom}")[1], counts)


@pytest.mark.parametrize("selected_indices", [[], [0], [2, 3, 11]])
@pytest.mark.parametrize("extension", ["bgen", "vcf"])
def test_only_variants_that_pass_the_filter_are_decoded(tmp_path, extension, selected_indices):
    counts = draw_counts(12, 30, dosages=True)
    path = write_genotypes(tmp_path / f"a.{extension}", counts)
    genotypes, actual = read_all(
        path, variant_filter=lambda variants, _: variants.index.isin(selected_indices)
    )
    assert genotypes.variants["id"].to_dict() == {
        index: f"rs{file_index + 1}" for index, file_index in enumerate(selected_indices)
    }
    assert_allclose(actual, counts[selected_indices], atol=TOLERANCE)


@pytest.mark.parametrize("extension", ["bgen", "vcf.gz"])
def test_the_cache_does_not_depend_on_the_thread_count(tmp_path, extension):
    path = write_genotypes(tmp_path / f"a.{extension}", draw_counts(1100, 10, dosages=True))
    for threads in (1, 3):
        transcode_file(path, tmp_path / str(threads), threads)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "3").read_bytes()


def test_rare_variants_are_compressed_in_the_cache(tmp_path):
    counts = np.zeros((20, 5000))
    counts[:, ::100] = 0.5
    path, cache = write_genotypes(tmp_path / "a.bgen", counts), tmp_path / "cache"
    transcode_file(path, cache, 1)
    reader = open_genotypes([path], {path: cache}).reader
    assert_allclose(reader.read(np.arange(20)).to_dense(), counts, atol=TOLERANCE)
    assert reader.sizes.sum() < counts.size / 4


def test_a_corrupt_cache_is_rejected(tmp_path):
    path, cache = write_genotypes(tmp_path / "a.bgen", draw_counts(3, 5)), tmp_path / "cache"
    transcode_file(path, cache, 1)
    cache.write_bytes(cache.read_bytes()[:-1])
    with pytest.raises(InputError, match="corrupt"):
        open_genotypes([path], {path: cache})


@pytest.mark.parametrize("extension", FORMATS)
def test_a_file_truncated_at_any_offset_is_rejected_before_decoding(tmp_path, extension):
    path = write_genotypes(tmp_path / f"a.{extension}", draw_counts(30, 21))
    content = path.read_bytes()
    validate_files([path])
    for size in [0, 2, 11, 25, *np.random.default_rng(3).integers(len(content), size=8), len(content) - 1]:
        path.write_bytes(content[:size].rstrip(b"\n"))
        with pytest.raises(InputError, match=f"a.{extension}"):
            validate_files([path])


@pytest.mark.parametrize("extension", FORMATS)
def test_a_file_of_another_format_is_rejected(tmp_path, extension):
    path = write_genotypes(tmp_path / f"a.{extension}", draw_counts(3, 5))
    path.write_text("<html>This file has moved.</html>\n")
    with pytest.raises(InputError, match=r"lacks the magic bytes|no readable VCF header"):
        validate_files([path])


@pytest.mark.parametrize("extension", FORMATS[:4])
def test_duplicate_ids_are_rejected(tmp_path, extension):
    path = write_genotypes(tmp_path / f"a.{extension}", draw_counts(3, 3), ["a", "b", "a"])
    with pytest.raises(InputError, match=r"more than once, such as 'a'|unique sample IDs"):
        validate_files([path])


def test_files_with_different_samples_are_rejected(tmp_path):
    first = write_genotypes(tmp_path / "a.bed", draw_counts(3, 2), ["x", "y"])
    second = write_genotypes(tmp_path / "b.pgen", draw_counts(3, 2), ["x", "z"], variant_offset=3)
    for function in (validate_files, read_samples, open_genotypes):
        with pytest.raises(InputError, match=r"different samples: 2 are .* 'y', 'z'"):
            function([first, second])


def test_a_copy_of_a_file_is_rejected(tmp_path):
    paths = [write_genotypes(tmp_path / name, draw_counts(3, 5)) for name in ("a.bed", "b.pgen")]
    with pytest.raises(InputError, match="the same variants"):
        validate_files(paths)


def test_errors_of_all_files_are_reported_together(tmp_path):
    paths = [write_genotypes(tmp_path / name, draw_counts(3, 5)) for name in ("a.bed", "b.pgen")]
    for name in ("a.fam", "b.pvar"):
        (tmp_path / name).unlink()
    with pytest.raises(InputError, match=r"(?s)a.fam is missing.*b.pvar is missing.*c.bgen cannot be opened"):
        validate_files([*paths, tmp_path / "c.bgen"])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("example.bed", "example.pgen"),
        ("example.bed", "example.bgen"),
        ("example_3chr.bed", "example_3chr_zstd.bgen"),
        ("tiny1000G.vcf.gz", "tiny1000G.bgen"),
    ],
)
def test_real_cohorts_agree_between_formats(public_data, first, second):
    (first_genotypes, counts), (second_genotypes, second_counts) = (
        read_all(public_data / "formats" / name) for name in (first, second)
    )
    locus_columns = ["chromosome", "position", "id"]
    pd.testing.assert_frame_equal(
        first_genotypes.variants[locus_columns], second_genotypes.variants[locus_columns]
    )
    swapped = (
        first_genotypes.variants["effect_allele"] != second_genotypes.variants["effect_allele"]
    ).to_numpy()
    # The tiny1000G files themselves differ on the last sample's X, as plink2 also finds.
    autosomal = (first_genotypes.variants["chromosome"] != "X").to_numpy()
    differs = counts != np.where(swapped[:, None], 2 - second_counts, second_counts)
    assert not differs[autosomal].any()
    assert not differs[:, :-1].any()


def test_real_per_chromosome_fileset_opens_by_its_prefix(public_data):
    genotypes, counts = read_all(public_data / "ancestries/ref.chr{chrom}")
    assert counts.shape == (1000, 3313)
    assert genotypes.samples.iloc[1].tolist() == ["0", "HG00097", 2]
    assert np.nansum(counts, dtype=float) == 2_277_746  # The sum of ALT_CTS from plink2 --freq counts.


def test_samples_absent_from_one_file_are_excluded_and_counted(tmp_path):
    counts = draw_counts(6, 3)
    first = write_genotypes(tmp_path / "a.bed", counts[:3], "abc")
    second = write_genotypes(tmp_path / "x.vcf", counts[3:, [2, 0]], "ca", variant_offset=3)
    genotypes, actual = read_all(first, second)
    assert_array_equal(actual, counts[:, [0, 2]])
    assert genotypes.samples["IID"].tolist() == read_samples([first, second])["IID"].tolist() == ["a", "c"]
    assert [(item.code, item.fields["sample_count"]) for item in genotypes.diagnostics] == [
        ("samples_not_in_all_files", 1)
    ]


@pytest.mark.parametrize("dosages", [False, True])
def test_batches_of_samples_are_stacked_with_alleles_aligned(tmp_path, dosages):
    counts = np.hstack([draw_counts(150, 4, dosages=dosages), draw_counts(150, 3, seed=1)])
    paths = [
        write_genotypes(tmp_path / "a1.vcf", counts[:70, :4], "abcd"),
        write_genotypes(tmp_path / "b.bed", 2 - counts[1:, 4:], "efg", variant_offset=1),
        write_genotypes(tmp_path / "a2.pgen", counts[70:, 3::-1], "dcba", variant_offset=70),
    ]
    (tmp_path / "b.bim").write_text((tmp_path / "b.bim").read_text().replace("A\tG", "G\tA"))
    genotypes, actual = read_all(*paths)
    counts[0, 4:] = np.nan
    assert genotypes.samples["IID"].tolist() == list("abcdefg")
    assert genotypes.reader.has_dosages == dosages
    assert_allclose(actual, counts, atol=TOLERANCE)


def test_chromosomes_with_unrelated_ids_are_not_stacked(tmp_path):
    paths = [
        write_vcf(tmp_path / f"{name}.vcf", [f"p{name}"], [f"{name} 5 . G A . . . GT 0/1"]) for name in "12"
    ]
    with pytest.raises(InputError, match="neither a sample ID nor a chromosome"):
        read_all(*paths)


@pytest.mark.parametrize("extension", ["vcf", "bgen"])
def test_the_cache_holds_nothing_of_a_removed_sample(tmp_path, extension):
    counts, cache = draw_counts(9, 3, dosages=True), tmp_path / "cache"
    path = write_genotypes(tmp_path / f"a.{extension}", counts, ["first", "withdrawn", "last"])
    transcode_file(path, cache, 1, match_removed=lambda ids: ids == "withdrawn")
    counts[:, 1] = np.nan
    assert_allclose(
        open_genotypes([path], {path: cache}).read(np.arange(9)).to_dense(), counts, atol=TOLERANCE
    )
    assert b"withdrawn" not in cache.read_bytes()


@settings(derandomize=True, database=None, deadline=None, max_examples=8)
@given(
    quarters=arrays(int, st.tuples(st.integers(1, 5), st.integers(1, 70)), elements=st.integers(-1, 8)),
    ids=st.lists(st.text("aB07.e-_", min_size=1, max_size=4), min_size=1, unique=True),
)
@pytest.mark.parametrize("extension", FORMATS)
def test_any_genotypes_and_ids_survive_a_round_trip(tmp_path_factory, extension, quarters, ids):
    counts = np.where(quarters < 0, np.nan, quarters // 4 if extension == "bed" else quarters / 4)
    ids = [*ids, *(f"p{index}" for index in range(70))][: counts.shape[1]]
    path = write_genotypes(tmp_path_factory.mktemp("round_trip") / f"a.{extension}", counts, ids)
    genotypes, actual = read_all(path, missing_calls="impute")
    assert genotypes.samples["IID"].tolist() == ids
    assert_allclose(actual, counts, atol=TOLERANCE)
