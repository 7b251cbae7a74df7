"""Which steps share a cluster job."""

import re

import pytest

from prsflow.config.loading import parse_study
from prsflow.workflow.resources import RULE_ORDER, ResourceEstimates
from tests.studies import ROOT, run_command

SHARDED_RULES = ["count_genotypes", "run_gwas", "compute_ld", "compute_gwas_ld"]


def get_groups(sample_count, variant_count, **settings):
    config = {"genotypes": "a.bed", "samples": "a.tsv", "traits": {"height": {"type": "quantitative"}}}
    estimates = ResourceEstimates(
        parse_study(config | settings, "config"),
        sample_count,
        variant_count,
        external_bytes=0,
        scoring_file_bytes=(),
        file_bytes=(sample_count * variant_count // 4,),
    )
    return {rule: estimates.get_group(rule) for rule in RULE_ORDER}


def test_a_small_study_is_one_group():
    assert set(get_groups(2_000, 10_000).values()) == {"steps1"}


@pytest.mark.parametrize(
    ("settings", "expected"), [({"bootstrap": {"jobs": 2}}, ["bootstrap"]), ({"shards": 2}, SHARDED_RULES)]
)
def test_parallel_jobs_are_not_grouped_and_end_a_group(settings, expected):
    groups = get_groups(2_000, 10_000, **settings)
    assert [rule for rule, group in groups.items() if not group] == expected
    assert groups["match_weights"] != groups["write_report"]


def test_a_biobank_submits_its_long_steps_separately():
    groups = get_groups(500_000, 1_000_000)
    long_rules = [*SHARDED_RULES, "find_structure", "fit_null_model", "learn_weights", "score_people"]
    assert [rule for rule in long_rules if groups[rule]] == []


def test_the_rule_order_lists_every_submitted_rule_after_its_dependencies(tmp_path):
    assert {*RULE_ORDER, "simulate_demo"} == {path.stem for path in ROOT.glob("scripts/*.py")}
    graph = run_command(tmp_path, "run", "--dry-run", "--rulegraph", "dot")
    names, order = dict(re.findall(r'(\d+)\[label = "(\w+)"', graph)), ["simulate_demo", *RULE_ORDER, "all"]
    edges = [(names[source], names[target]) for source, target in re.findall(r"(\d+) -> (\d+)", graph)]
    assert edges
    assert [edge for edge in edges if order.index(edge[0]) > order.index(edge[1])] == []
