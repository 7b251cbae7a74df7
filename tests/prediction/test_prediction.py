"""A model of two simulated populations, applied to new samples of those and of a third."""

import gzip
import json
import re
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import kstest

from prsflow.ancestry.pca import compute_principal_components
from prsflow.api.model import load_model
from prsflow.core.errors import InputError
from prsflow.domain.genotypes.blocks import Calls
from prsflow.domain.weights import Weights
from prsflow.io.genotypes.bed import write_bed
from prsflow.io.genotypes.opening import open_genotypes
from prsflow.prediction.application import LOW_COVERAGE, UNSEEN_ANCESTRY
from prsflow.prediction.assembly import StudySamples, assemble_model
from prsflow.prediction.model import read_model, write_model
from tests.io.genotypes.files import write_genotypes

VARIANT_COUNT = 2000
_RNG = np.random.default_rng(0)
_ANCESTRAL = _RNG.uniform(0.2, 0.8, (VARIANT_COUNT, 1))
FREQUENCIES = _RNG.beta(9 * _ANCESTRAL, 9 * (1 - _ANCESTRAL), (VARIANT_COUNT, 3))  # Fst is 0.1.
# Effects that follow the frequency differences separate the populations' raw scores by many SDs.
EFFECTS = _RNG.normal(size=VARIANT_COUNT) + 2 * (FREQUENCIES[:, 1] - FREQUENCIES[:, 0])
POPULATIONS = np.repeat([0, 1], [900, 600])


def draw_counts(populations, seed):
    rng = np.random.default_rng(seed)
    counts = rng.binomial(2, FREQUENCIES[:, populations]).astype(float)
    counts[rng.random(counts.shape) < 0.01] = np.nan
    return counts


def write_cohort(path, counts, variant_mask=slice(None), alleles="A G", position_offset=0):
    indices = np.arange(VARIANT_COUNT)[variant_mask]
    write_bed(path, [Calls.from_counts(counts[indices])])
    lines = [f"1 rs{index + 1} 0 {100 * (index + 1) + position_offset} {alleles}\n" for index in indices]
    path.with_suffix(".bim").write_text("".join(lines))
    path.with_suffix(".fam").write_text("".join(f"0 p{index} 0 0 0 -9\n" for index in range(counts.shape[1])))
    return path


def build_model(path, min_cell_count=10, fits=None, fold_indices=None):
    genotypes, indices = open_genotypes([path]), np.arange(VARIANT_COUNT)
    mask = np.ones(genotypes.sample_count, bool)
    components = compute_principal_components(
        genotypes, indices, np.flatnonzero(mask), component_count=3, seed=1, threads=1
    )
    samples = StudySamples(mask, mask, components.values, components.model, fold_indices=fold_indices)
    fits = fits or [Weights.from_effects(indices, EFFECTS, np.full(VARIANT_COUNT, np.nan))]
    model = assemble_model(
        genotypes, {("y", "s"): fits}, {}, samples, min_cell_count=min_cell_count, threads=1
    )
    return replace(model, scores=[replace(score, min_coverage=0.75) for score in model.scores])


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    write_model(
        directory / "model.zip", build_model(write_cohort(directory / "a.bed", draw_counts(POPULATIONS, 1)))
    )
    return directory / "model.zip"


@pytest.fixture
def predict(model_path, tmp_path):
    def predict_counts(counts, *arguments, **keywords):
        return load_model(model_path).predict(
            write_cohort(tmp_path / "new.bed", counts, *arguments, **keywords)
        )

    return predict_counts


def test_raw_scores_are_sums_with_the_studys_frequencies_for_missing_calls(predict):
    counts, means = draw_counts(POPULATIONS[::30], 2), np.nanmean(draw_counts(POPULATIONS, 1), axis=1)
    assert_allclose(
        predict(counts)["raw"], EFFECTS @ np.where(np.isnan(counts), means[:, None], counts), atol=1e-6
    )


@pytest.mark.parametrize("representation", ["absent", "uncalled"])
def test_percentiles_are_uniform_in_each_ancestry_and_lacking_variants_shift_none(predict, representation):
    counts, is_typed = draw_counts(POPULATIONS, 2), np.random.default_rng(3).random(VARIANT_COUNT) > 0.15
    complete = predict(counts)
    if representation == "absent":
        partial = predict(counts, is_typed)
    else:
        partial = predict(np.where(is_typed[:, None], counts, np.nan))
    assert complete["raw"].groupby(POPULATIONS).mean().diff().iloc[1] > 3 * complete["raw"][:900].std()
    for population in (0, 1):
        mask = population == POPULATIONS
        assert kstest(complete["percentile"][mask] / 100, "uniform").pvalue > 0.001
        assert abs((partial["z"] - complete["z"])[mask].mean()) < 0.05
        assert partial["z"][mask].std() == pytest.approx(complete["z"][mask].std(), abs=0.05)


@pytest.mark.parametrize("extension", ["bed", "pgen", "bgen", "vcf"])
def test_one_sample_gets_the_same_values_alone_in_any_format(predict, model_path, tmp_path, extension):
    counts = draw_counts(POPULATIONS[::30], 2)
    alone = load_model(model_path).predict(write_genotypes(tmp_path / f"one.{extension}", counts[:, :1]))
    pd.testing.assert_frame_equal(alone, predict(counts).iloc[:1], atol=1e-9, rtol=0)


@pytest.mark.parametrize("alleles", ["G A", "C T"])
def test_allele_order_strand_and_build_change_nothing(predict, alleles):
    counts = draw_counts(POPULATIONS[::30], 2)
    recoded = predict(2 - counts, alleles=alleles, position_offset=1_000_007)
    pd.testing.assert_frame_equal(recoded, predict(counts), atol=1e-9, rtol=0)


def test_low_coverage_and_an_unseen_ancestry_give_missing_values_with_a_reason(predict):
    counts = draw_counts([0, 1, 0, 2], 2)
    counts[::2, 2] = np.nan
    table = predict(counts)
    assert table["reason"].tolist() == ["", "", LOW_COVERAGE, UNSEEN_ANCESTRY]
    assert table["percentile"].isna().tolist() == [False, False, True, True]
    assert table["raw"].isna().tolist() == [False, False, True, False]


def test_weights_fitted_on_every_sample_are_normalized_by_their_out_of_sample_variance(tmp_path):
    counts, folds = draw_counts(np.zeros(500, int), 1), np.arange(500) % 5
    centered = np.nan_to_num(counts - np.nanmean(counts, axis=1, keepdims=True))
    noise, frequency = np.random.default_rng(4).normal(size=500), np.nanmean(counts, axis=1) / 2
    # Marginal effects on noise: in their own samples, these scores have five times the variance.
    fits = [
        Weights.from_effects(np.arange(VARIANT_COUNT), centered @ (noise * (folds != fold)), frequency)
        for fold in range(6)
    ]
    model = build_model(write_cohort(tmp_path / "a.bed", counts), fits=fits, fold_indices=folds)
    write_model(tmp_path / "model.zip", model)
    table = load_model(tmp_path / "model.zip").predict(
        write_cohort(tmp_path / "b.bed", draw_counts([0] * 500, 2))
    )
    assert table["z"].std() == pytest.approx(1, abs=0.15)


def test_the_model_holds_nothing_of_rare_carriers_or_of_a_tiny_study(tmp_path):
    counts = draw_counts(POPULATIONS[:90], 1)
    counts[0] = np.eye(90)[0]
    path = write_cohort(tmp_path / "a.bed", counts)
    model = build_model(path)
    assert not model.dosage_slopes[0].any()
    assert model.dosage_slopes[1:].any()
    write_model(tmp_path / "model.zip", tiny_model := build_model(path, min_cell_count=91))
    assert tiny_model.variants.empty
    with pytest.raises(InputError, match="`min_cell_count`"):
        read_model(tmp_path / "model.zip")


@pytest.mark.parametrize("offset", [0, 300, 20_000, -30])
def test_a_truncated_or_altered_file_is_rejected(model_path, tmp_path, offset):
    data = model_path.read_bytes()
    altered = data[:offset] + bytes(8) + data[offset + 8 :] if offset > 0 else data[:offset]
    (tmp_path / "model.zip").write_bytes(altered)
    with pytest.raises(InputError, match="is corrupt, or is not a prsflow model"):
        load_model(tmp_path / "model.zip")


def test_a_later_format_version_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.writestr("model.json", json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match=r"format version 2.*Upgrade"):
        load_model(tmp_path / "model.zip")


def test_genotypes_of_another_build_without_ids_are_lifted_over(predict, model_path, tmp_path):
    write_model(tmp_path / "model.zip", replace(read_model(model_path), genome_build="GRCh37"))
    chain = tmp_path / "hg19ToHg38.over.chain.gz"
    chain.write_bytes(gzip.compress(b"chain 1 chr1 900000 + 0 300000 chr1 900000 + 7 300007 1\n300000\n\n"))
    counts = draw_counts(POPULATIONS[::100], 2)
    path = write_cohort(tmp_path / "lifted.bed", counts, position_offset=7)
    path.with_suffix(".bim").write_text(re.sub(r"rs\d+", ".", path.with_suffix(".bim").read_text()))
    table = load_model(tmp_path / "model.zip").predict(path, genome_build="GRCh38", chains=[chain])
    pd.testing.assert_frame_equal(table, predict(counts), atol=1e-9, rtol=0)
