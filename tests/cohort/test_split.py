from collections import Counter

import numpy as np
import pandas as pd
import pytest

from prsflow.core.errors import InputError
from tests.cohort.cohorts import (
    get_diagnostic_fields,
    run_split,
)


def create_pairs(*pairs, kinship=0.25):
    return pd.DataFrame(list(pairs), columns=["first", "second"]).assign(kinship=kinship)


def create_set_column(**sizes):
    return np.repeat([name.replace("blank", "") for name in sizes], list(sizes.values())).astype(object)


@pytest.mark.parametrize(
    ("discovery", "tuning", "sizes"),
    [
        (True, True, {"discovery": 700, "tuning": 100, "target": 200}),
        (True, False, {"discovery": 700, "target": 300}),
        (False, True, {"tuning": 100, "target": 900}),
        (False, False, {"target": 1000}),
    ],
)
def test_the_fraction_of_an_unneeded_set_is_added_to_the_target(discovery, tuning, sizes):
    assert Counter(run_split(1000, needs_discovery=discovery, needs_tuning=tuning).sets) == sizes


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("folds", [None, 4])
def test_the_split_is_grouped_by_family_and_stratified_by_case_status(seed, folds):
    rng = np.random.default_rng(seed)
    declared_families, edges = rng.integers(0, 4000, 2000), rng.integers(0, 2000, (200, 2))
    declared_families[:60] = -1
    eligible_mask, case_mask = rng.random(2000) < 0.95, rng.random(2000) < 0.05
    options = {
        "declared_families": declared_families,
        "pairs": create_pairs(*edges),
        "eligible_mask": eligible_mask,
        "seed": seed,
    }
    assignment = run_split(2000, {"folds": folds}, strata=case_mask.astype(int), **options)
    edges = edges[eligible_mask[edges].all(axis=1)]
    for sets in assignment.fold_sets or [assignment.sets]:
        assert ((sets == "left_out") == ~eligible_mask).all()
        assert (sets[edges[:, 0]] == sets[edges[:, 1]]).all()
        assert pd.Series(sets[eligible_mask]).groupby(declared_families[eligible_mask]).nunique().max() == 1
    target = (assignment.fold_sets or [assignment.sets])[0] == "target"
    fraction = 0.25 if folds else 0.2
    assert target.sum() == pytest.approx(fraction * eligible_mask.sum(), abs=5)
    assert case_mask[target].sum() == pytest.approx(fraction * case_mask[eligible_mask].sum(), abs=7)


def test_the_split_depends_on_the_seed_and_not_on_ineligible_samples():
    eligible_mask = np.arange(300) % 3 > 0
    sets = run_split(300, eligible_mask=eligible_mask, pairs=create_pairs((0, 1), (0, 2))).sets
    assert (
        sets[eligible_mask].tolist() == run_split(200).sets.tolist() != run_split(200, seed=2).sets.tolist()
    )


def test_every_sample_is_evaluated_in_exactly_one_fold():
    assignment = run_split(1000, {"folds": 5})
    *folds, final = assignment.fold_sets
    assert set(assignment.sets) == {"target"} and Counter(final) == {"discovery": 900, "tuning": 100}
    for fold, sets in enumerate(folds, 1):
        assert Counter(sets) == {"discovery": 720, "tuning": 80, "target": 200}
        assert ((sets == "target") == (assignment.folds == fold)).all()
    assert run_split(100, {"folds": 5}, needs_discovery=False, needs_tuning=False).folds is None


@pytest.mark.parametrize("settings", [{}, {"folds": 3}, {"column": "set"}])
@pytest.mark.parametrize("needs_discovery", [True, False])
def test_overlapping_samples_and_relatives_are_restricted_to_discovery(settings, needs_discovery):
    sample_indices = np.arange(600)
    predefined_sets = (
        np.where(sample_indices % 5 < 3, "discovery", "target").astype(object)
        if "column" in settings
        else None
    )
    assignment = run_split(
        600,
        settings,
        eligible_mask=sample_indices >= 10,
        overlap_mask=sample_indices < 40,
        declared_families=np.where(sample_indices < 80, sample_indices % 40, sample_indices),
        pairs=create_pairs(*zip(range(40), range(83, 123), strict=True)),
        predefined_sets=predefined_sets,
        needs_discovery=needs_discovery,
    )
    for sets in [assignment.sets, *(assignment.fold_sets or [])]:
        assert set(sets[:80]) | set(sets[83:123]) <= {"discovery", "left_out"}
    assert (assignment.exclusion_reasons[10:][assignment.sets[10:] == "left_out"] != "").all()


def test_predefined_sets_exclude_blanks_and_relatives_and_draw_tuning_from_discovery():
    predefined_sets = create_set_column(discovery=100, target=50, blank=5)
    pairs = pd.concat([create_pairs((0, 100), (101, 102), (103, 150)), create_pairs((1, 104), kinship=0.05)])
    declared_families = np.where(np.arange(155) == 105, 2, np.arange(155))
    assignment = run_split(
        155,
        {"column": "set"},
        predefined_sets=predefined_sets,
        pairs=pairs,
        declared_families=declared_families,
    )
    assert np.flatnonzero(assignment.sets == "left_out").tolist() == [100, 105, *range(150, 155)]
    assert Counter(assignment.sets[:100]) == {"discovery": 90, "tuning": 10}
    assert assignment.families[101] == assignment.families[102]
    assert assignment.tables["flow"][["lost", "left"]].to_numpy().tolist() == [[5, 150], [2, 148]]


def test_tuning_drawn_from_predefined_sets_ignores_target_outcomes():
    predefined_sets, strata = create_set_column(discovery=200, target=200), np.arange(400) % 7 // 3
    changed = np.where(predefined_sets == "target", 2, strata)
    first, second = (
        run_split(400, {"column": "set"}, predefined_sets=predefined_sets, strata=values).sets
        for values in (strata, changed)
    )
    assert first.tolist() == second.tolist()


def test_predefined_sets_apply_when_no_score_is_fitted():
    predefined_sets = create_set_column(discovery=30, tuning=10, target=20)
    sets = run_split(
        60, {"column": "set"}, predefined_sets=predefined_sets, needs_discovery=False, needs_tuning=False
    ).sets
    assert sets.tolist() == ["left_out"] * 40 + ["target"] * 20


PATH_EDGES = [(sample, sample + 1) for sample in range(99)]
EQUAL_SETS = create_set_column(discovery=50, target=50)


@pytest.mark.parametrize(
    ("settings", "overrides", "message"),
    [
        ({}, {"pairs": create_pairs(*PATH_EDGES, kinship=0.15)}, "one cluster.*`max_kinship: 0.177`"),
        ({}, {"pairs": create_pairs(*PATH_EDGES, kinship=0.5)}, "set `max_kinship: null`"),
        ({}, {"declared_families": np.arange(100) // 60, "is_human": False}, r"family IDs \(FID\)"),
        ({}, {"overlap_mask": np.arange(100) < 95}, "`overlap` file"),
        ({}, {"eligible_mask": np.arange(100) < 2}, "2 samples are too few"),
        ({}, {"eligible_mask": np.zeros(100, bool)}, "0 samples are too few"),
        ({"tuning": 0}, {}, "`split.tuning` is 0"),
        (
            {"column": "set"},
            {"predefined_sets": create_set_column(target=100)},
            "discovery set. Check the column 'set'",
        ),
        (
            {"column": "set"},
            {
                "predefined_sets": EQUAL_SETS,
                "pairs": create_pairs(*((n, n + 50) for n in range(30)), kinship=0.1),
            },
            "only 20 of its 50.*`max_kinship: 0.125`",
        ),
    ],
)
def test_an_infeasible_split_raises_an_error_with_its_fix(settings, overrides, message):
    with pytest.raises(InputError, match=message):
        run_split(100, settings, **overrides)


def test_a_large_family_never_dominates_a_small_set():
    declared_families = np.append(np.arange(600) // 120, 5 + np.arange(400))
    sets = run_split(1000, declared_families=declared_families, is_human=False).sets
    assert set(sets[:600]) == {"discovery"} and Counter(sets[600:])["target"] == 200


@pytest.mark.parametrize(
    ("options", "is_family"),
    [
        ({}, False),
        ({"is_human": False}, True),
        ({"is_human": False, "pairs": create_pairs((0, 1)), "kinship_cutoff": 0.0884}, False),
        (
            {
                "pairs": create_pairs(*((n, n - n % 40) for n in range(1040) if n % 40)),
                "kinship_cutoff": 0.0884,
            },
            True,
        ),
    ],
)
def test_large_fid_groups_are_families_only_if_kinship_or_the_species_allows(options, is_family):
    labels = np.arange(1040) // 40
    assignment = run_split(1040, declared_families=labels, **options)
    assert set(pd.Series(assignment.sets == "target").groupby(labels).nunique()) == {1 if is_family else 2}
    assert ("fid_not_families" not in get_diagnostic_fields(assignment)) == is_family


@pytest.mark.parametrize("settings", [{}, {"folds": 4}])
def test_matched_sets_stay_in_one_set_without_becoming_families(settings):
    matched_sets, centers = np.random.default_rng(1).permutation(600) // 3, np.arange(600) % 2
    assignment = run_split(
        600, settings, matched_sets=[matched_sets, centers], overlap_mask=np.arange(600) < 20
    )
    for sets in assignment.fold_sets or [assignment.sets]:
        assert pd.Series(sets).groupby(matched_sets).nunique().max() == 1
    assert len(set(assignment.families)) == 600
