"""Each sample's set, after the tables, the scores and the split are applied."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from prsflow.cohort.membership import Cohort, build_cohort, validate_x_dosages
from prsflow.config.study import Study
from prsflow.core.errors import InputError
from prsflow.evaluation.joining import build_target, measure_genetic_distance
from prsflow.io.phenotypes.reading import parse_phenotype_frame
from tests.support import create_genotypes

RNG = np.random.default_rng(0)
SAMPLES = pd.DataFrame(
    {
        "IID": [f"p{index}" for index in range(600)],
        "a": np.arange(600) % 5 == 0,
        "b": np.arange(600) % 5 == 1,
        "prs": RNG.normal(size=600),
        "set": ["discovery"] * 400 + ["target"] * 200,
    }
)
TRAITS = {"a": {"type": "binary"}, "b": {"type": "binary"}}


def split_frame(samples, structure=None, **settings):
    study = Study(traits=TRAITS, **{"split": {"column": "set"}, **settings})
    phenotypes = parse_phenotype_frame(samples, study.phenotype_settings)
    cohort = build_cohort(
        phenotypes,
        structure,
        split=study.split,
        needs_discovery=True,
        needs_tuning=True,
        overlap_files=study.overlap_files,
        id_column=None,
        is_human=True,
        seed=study.seed,
    )
    return study.phenotype_settings, cohort, phenotypes


def test_only_target_samples_need_a_score_column():
    samples = SAMPLES.assign(prs=SAMPLES["prs"].where(SAMPLES.index >= 420))
    _, cohort, phenotypes = split_frame(samples, scores={"mine": {"column": "prs", "traits": "a"}})
    assert len(cohort.select_training_data(phenotypes, "a")[0].data) == 400
    target, exclusions = cohort.select_target_data(phenotypes, "a", phenotypes.scores)
    assert len(target) == 180
    assert exclusions["flow"][["lost", "left"]].to_numpy().tolist() == [[20, 180]]
    assert (
        cohort.summarize(phenotypes, {("a", "mine"): phenotypes.scores["mine"]})["sets"]
        .query("trait == 'a'")["n"]
        .sum()
        == 580
    )


def test_outcomes_in_a_predefined_target_do_not_select_the_tuning_set():
    common_in_target = [SAMPLES.assign(**{name: SAMPLES[name] | (SAMPLES.index > 500)}) for name in TRAITS]
    first, second = (split_frame(samples)[1].assignment.sets for samples in common_in_target)
    assert "tuning" in first
    assert list(first) == list(second)


def test_under_cross_validation_genetic_distance_is_from_all_samples(tmp_path):
    (tmp_path / "used.txt").write_text("p0\np1\n")
    pcs = RNG.normal(size=(600, 1))
    pcs[:2, 0] = 3, 4
    structure = SimpleNamespace(
        pcs=pcs,
        reference=None,
        uncorrected_pcs=None,
        pairs=None,
        kinship_cutoff=None,
        is_human=True,
        exclusion_reasons=np.full(600, "", object),
    )
    scores = {"mine": {"column": "prs", "overlap": str(tmp_path / "used.txt")}}
    settings, cohort, phenotypes = split_frame(SAMPLES, structure, split={"folds": 3}, scores=scores)
    target = build_target(
        "a",
        settings,
        phenotypes,
        cohort,
        score_names=["mine"],
        fitted_scores=(),
        scores={("a", "mine"): SAMPLES["prs"].to_numpy()},
        normalized_scores={},
        quantile_reference="lowest",
        min_cell_count=10,
        distance=measure_genetic_distance(cohort, ["mine"], True, {})[0],
    )
    assert np.corrcoef(target.distance, np.abs(target.pcs[:, 0]))[0, 1] > 0.95


@pytest.mark.parametrize(
    ("has_gwas", "positions", "origin", "center"),
    [
        (True, {"b": [5]}, None, 0),
        (True, {"a": [5]}, "gwas", 5),
        (False, {"b": [5]}, "gwas", 5),
        (False, {}, "cohort", 1),
    ],
)
def test_genetic_distance_is_from_the_gwas_of_the_headline_score(has_gwas, positions, origin, center):
    sets, pcs = np.array(["discovery", "tuning", "target", "target"]), np.array([[-1.0], [1], [0], [4]])
    cohort = Cohort(SimpleNamespace(sets=sets, folds=None), pcs, None)
    distance, note = measure_genetic_distance(cohort, ["a", "b"], has_gwas, positions)
    np.testing.assert_allclose(distance / distance[0], np.abs(pcs[:, 0] - center) / (1 + center))
    assert (note and note.fields["origin"]) == origin


def test_haploid_x_dosages_of_undeclared_males_are_an_error():
    is_male = np.arange(300) % 2
    dosages = np.random.default_rng(1).binomial(2 - is_male, 0.4, (3, 300))
    validate_x_dosages(create_genotypes(dosages * (1 + is_male), ["X"] * 3, np.arange(3) + 10**7), is_male)
    with pytest.raises(InputError, match="never exceed 1"):
        validate_x_dosages(create_genotypes(dosages, ["X"] * 3, np.arange(3) + 10**7), is_male)
