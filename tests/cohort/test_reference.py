import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from prsflow.ancestry.classification import AncestryClassifier, AncestryRange, compute_dispersions
from prsflow.cohort.reference import ReferencePanel, fit_reference_normalizers
from prsflow.core.errors import InputError
from prsflow.domain.weights import Weights
from prsflow.io.genotypes.opening import open_genotypes
from prsflow.io.phenotypes.labels import read_population_labels
from tests.cohort.cohorts import create_genome_wide, draw_counts, draw_frequencies, run_structure

VARIANT_COUNT = 1500
PANEL_LABELS = np.repeat(["A", "B", "C"], 200).astype(object)
ORIGINS = np.repeat(["A", "B", "unassigned"], [300, 200, 50])
ALL_SAMPLES = np.ones(len(ORIGINS), bool)


@pytest.fixture(scope="module")
def counts():
    """A panel of A, B and C, and a cohort of A, B and a fourth population."""
    rng = np.random.default_rng(1)
    frequency = draw_frequencies(rng, VARIANT_COUNT, [1] * 4)
    sizes = ([200, 200, 200, 0], [300, 200, 0, 50])
    return [draw_counts(rng, np.repeat(frequency, size, axis=1)) for size in sizes]


def project_cohort(counts, panel_mask=slice(None), sample_indices=slice(None), pc_count=None):
    panel, genotypes = (
        create_genome_wide(counts[0][panel_mask]),
        create_genome_wide(counts[1][:, sample_indices]),
    )
    panel = replace(panel, variants=genotypes.variants[panel_mask].reset_index(drop=True))
    panel = ReferencePanel.from_genotypes(panel, genotypes, ALL_SAMPLES[sample_indices], 1)
    return genotypes, panel, run_structure(genotypes, pc_count=pc_count, reference=(panel, PANEL_LABELS))


def test_samples_get_their_population_or_none_and_unshrunk_pcs(counts):
    structure = project_cohort(counts, pc_count=3)[2]
    reference = structure.reference
    assert reference.labels.tolist() == ORIGINS.tolist()
    assert reference.probabilities[:500].min() > 0.99 and np.isnan(reference.probabilities[500:]).all()
    assert reference.pcs[:300, :2].mean(axis=0) == pytest.approx(
        reference.panel_pcs[:200, :2].mean(axis=0), abs=0.003
    )
    np.testing.assert_array_equal(structure.pcs, reference.pcs[:, :3])
    assert structure.tables["genetic_ancestry"]["n"].tolist() == [300, 200, 0, 50]
    restored = AncestryClassifier.from_dict(json.loads(json.dumps(reference.classifier.to_dict())))
    assert restored.predict(reference.pcs)[0].tolist() == ORIGINS.tolist()
    single = project_cohort(counts, sample_indices=slice(1), pc_count=0)[2]
    assert single.pcs is None and single.reference.pcs == pytest.approx(reference.pcs[:1], abs=1e-9)


def test_the_range_of_a_cohort_contains_new_samples_of_its_populations_only(counts):
    study, new = create_genome_wide(counts[0][:, :400]), create_genome_wide(counts[1])
    model = run_structure(study, pc_count=10).pca_model
    study_values, new_values = (
        (
            model.project(genotypes, threads=1),
            compute_dispersions(genotypes, model.variant_indices, model.frequencies, 1),
        )
        for genotypes in (study, new)
    )
    ancestry_range = AncestryRange.from_dict(
        json.loads(json.dumps(AncestryRange.fit(*study_values).to_dict()))
    )
    is_inside = ancestry_range.contains(*new_values)
    assert is_inside[:500].all() and is_inside[500:].mean() < 0.1


@pytest.mark.parametrize("absent_fraction", [0, 0.2, 0.5])
def test_scores_are_normalized_against_the_panel_despite_absent_variants(counts, absent_fraction):
    rng = np.random.default_rng(2)
    genotypes, panel, structure = project_cohort(counts, rng.random(VARIANT_COUNT) >= absent_fraction)
    effects = rng.normal(0.3, 1, VARIANT_COUNT)
    weights = Weights.from_effects(np.arange(VARIANT_COUNT), effects, np.full(VARIANT_COUNT, np.nan))
    score = effects @ counts[1] + 7
    (normalizer,) = fit_reference_normalizers(
        genotypes,
        panel,
        structure.reference,
        [replace(weights, offset=7)],
        [score],
        ORIGINS != "unassigned",
        1,
    )
    if absent_fraction > 0.25:
        assert normalizer is None
        return
    z = normalizer.apply(score, structure.reference.pcs)
    for population in "AB":
        assert z[population == ORIGINS].mean() == pytest.approx(0, abs=0.25)
    assert z[:500].std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("IID,group\nperson0,A\n", "the column `population`"),
        ("IID,population\nHG1,A\n", "look like 'person0'"),
        ("IID,population\nperson0,A\nperson0,B\n", "more than one population"),
    ],
)
def test_invalid_labels_raise_with_the_cause(tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_population_labels(tmp_path / "labels.csv", pd.Series(["person0", "person1"]))


@pytest.mark.studies
def test_hapmap_samples_are_labeled_by_1000_genomes(public_data):
    directory = public_data / "reference_panel"
    genotypes, panel = (open_genotypes([directory / name]) for name in ("hapmap3.bed", "1000g.bed"))
    labels = read_population_labels(directory / "1000g.labels.tsv", panel.samples["IID"])
    panel = ReferencePanel.from_genotypes(panel, genotypes, np.ones(genotypes.sample_count, bool), 1)
    table = pd.read_table(directory / "hapmap3.labels.tsv", index_col="IID").loc[genotypes.samples["IID"]]
    table["label"] = run_structure(genotypes, reference=(panel, labels)).reference.labels
    table = table[table["in_1000g"] == 0]
    expected = {"CEU": "EUR", "CHB": "EAS", "CHD": "EAS", "JPT": "EAS", "YRI": "AFR", "LWK": "AFR"}
    accuracy = (
        (table["label"] == table["population"].map(expected | {"GIH": "unassigned"}))
        .groupby(table["population"])
        .mean()
    )
    assert accuracy[list(expected)].min() >= 0.97 and accuracy["GIH"] >= 0.9
