from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from prsflow.harmonization.weights import harmonize_weights
from prsflow.scoring.scores import compute_covered_scores
from prsflow.scoring.single_pass import SinglePassScorer
from tests.harmonization.support import create_scoring_file_input, create_weights_table, write_input
from tests.support import BlockReader, create_genotypes

VARIANT_COUNT = 1500
RANDOM = np.random.default_rng(0)
FREQUENCY = RANDOM.uniform(0.05, 0.95, VARIANT_COUNT)
COUNTS = RANDOM.binomial(2, FREQUENCY[:, None], (VARIANT_COUNT, 60)).astype(float)
COUNTS[RANDOM.random(COUNTS.shape) < 0.01] = np.nan
TABLE = create_weights_table(create_genotypes(COUNTS))


@dataclass(frozen=True)
class RecordingReader(BlockReader):
    read_counts: list[int] = field(default_factory=list)

    def read(self, variant_indices):
        self.read_counts.append(len(variant_indices))
        return super().read(variant_indices)


def score_both_ways(directory, tables, counts=COUNTS):
    """Return the scores of a single pass, those of separate passes, and how many variants the first read."""
    genotypes = create_genotypes(counts)
    inputs = [create_scoring_file_input(write_input(directory, table), (), 0.75) for table in tables]
    expected = compute_covered_scores(
        genotypes, [match.weights for match in harmonize_weights(inputs, genotypes)], 1
    )
    genotypes = replace(genotypes, reader=RecordingReader(genotypes.reader.block))
    scorer = SinglePassScorer(genotypes, threads=2)
    for match in harmonize_weights(inputs, genotypes, read_last_group=scorer.read_genotypes):
        scorer.weights.append(match.weights)
    return scorer.compute_scores(), expected, sum(genotypes.reader.read_counts)


@pytest.mark.parametrize("scale", [1, 0.75], ids=["calls", "dosages"])
@pytest.mark.parametrize(("score_count", "pass_count"), [(1, 1), (3, 1), (9, 1), (11, 2)])
def test_one_pass_per_group_gives_identical_scores(tmp_path, monkeypatch, score_count, pass_count, scale):
    monkeypatch.setattr("prsflow.harmonization.weights.MIN_ROWS_PER_PASS", 9 * VARIANT_COUNT)
    tables = [
        TABLE[10 * index :].assign(effect_weight=TABLE["effect_weight"] + index / 9)
        for index in range(score_count)
    ]
    tables[0] = tables[0].assign(allelefrequency_effect=FREQUENCY)
    scores, expected, read_count = score_both_ways(tmp_path, tables, COUNTS * scale)
    np.testing.assert_array_equal(scores, expected)
    assert read_count == pass_count * VARIANT_COUNT


def test_uncalled_variants_need_no_second_pass(tmp_path):
    counts = COUNTS.copy()
    counts[::100] = np.nan
    tables = [
        TABLE.assign(effect_allele="G", other_allele="A"),
        TABLE.assign(allelefrequency_effect=FREQUENCY),
    ]
    scores, expected, read_count = score_both_ways(tmp_path, tables, counts)
    np.testing.assert_allclose(scores, expected, atol=1e-11)
    assert read_count == VARIANT_COUNT


def test_only_a_score_that_a_sample_may_lack_is_read_again(tmp_path):
    counts = COUNTS.copy()
    counts[:10, 0] = np.nan
    scores, expected, read_count = score_both_ways(tmp_path, [TABLE, TABLE[:10]], counts)
    np.testing.assert_array_equal(scores, expected)
    assert np.argwhere(np.isnan(scores)).tolist() == [[0, 1]]
    assert read_count == VARIANT_COUNT + 10


def test_discarded_minor_allele_frequencies_do_not_impute_missing_calls(tmp_path):
    table = TABLE.assign(allelefrequency_effect=np.minimum(FREQUENCY, 1 - FREQUENCY))
    scores, expected, _ = score_both_ways(tmp_path, [table, TABLE])
    np.testing.assert_array_equal(scores, expected)
    np.testing.assert_array_equal(scores[:, 0], scores[:, 1])
