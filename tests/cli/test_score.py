from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from prsflow.core.errors import InputError
from tests.cli.support import run_score, write_vcf
from tests.harmonization.support import write_input

PLINK2_DIRECTORY = Path(__file__).parent / "plink2_score"
SNPS = [f"1 {index} rs{index} A G 0/0 0/0 0/0" for index in range(1, 9)]
INSERTION, DELETION = "1 50 rs77 A ATT 0/0 0/1 1/1", "1 50 rs78 ATT A 0/0 0/1 1/1"
BOTH_INDELS = "1 50 rs77 ATT ATTTT,A 0/0 0/1 1/1"


@pytest.fixture
def genotypes(tmp_path):
    return write_vcf(
        tmp_path, ["1 1 rs1;rs11 A G 0/0 0/1 1/1", "1 2 rs2:C:T C T 1/1 0/0 0/1"], ["11", "-2", "13"]
    )


@pytest.mark.parametrize("name", ["whole.vcf", "split.vcf", "whole.pgen"])
def test_scores_equal_plink2_sums_at_multiallelic_sites_and_on_x(tmp_path, name):
    """The stored sums are from `plink2 --pfile whole --score weights.txt cols=scoresums`."""
    scores = run_score(tmp_path, [PLINK2_DIRECTORY / "weights.txt"], PLINK2_DIRECTORY / name, min_coverage=0)
    expected = pd.read_table(PLINK2_DIRECTORY / "plink2.sscore")["SCORE1_SUM"]
    np.testing.assert_allclose(scores["weights"], expected, atol=1e-5)


@pytest.mark.parametrize(
    "snp_alleles", [("G A", "G A"), ("G A", "A G")], ids=["effect is ALT", "effect is either"]
)
@pytest.mark.parametrize(
    ("record", "row", "is_matched"),
    [
        (INSERTION, "rs77 1 50 ATT A", True),
        (INSERTION, "rs77 1 50 ATTTT ATT", True),
        (INSERTION, "1:49:CA:CATT 1 49 CATT CA", True),
        (INSERTION, "rs77 1 50 I D", True),
        (INSERTION, "rs77 1 51 TT -", True),
        (INSERTION, "rs77 1 51 TTT -", False),
        (BOTH_INDELS, "rs77 1 50 ATTTT ATT", True),
        (DELETION, "rs77 1 50 ATT A", False),
        (DELETION, ". 1 50 ATT A", False),
        (DELETION.replace("rs78", "1:50:ATT:A"), "1:50:A:ATT 1 50 ATT A", False),
        ("1 49 . CAT CGT,C 0/0 0/1 1/1", ". 1 50 G A", True),
    ],
)
def test_indels_match_in_any_representation_but_not_their_opposite(
    tmp_path, snp_alleles, record, row, is_matched
):
    rows = "".join(f"rs{index} 1 {index} {snp_alleles[index % 2]} 0\n" for index in range(1, 9))
    weights = write_input(tmp_path, f"rsID chr pos effect_allele other_allele weight\n{rows}{row} 0.3\n")
    scores = run_score(tmp_path, [weights], write_vcf(tmp_path, [*SNPS, record]), min_coverage=0)
    np.testing.assert_allclose(scores.iloc[:, 0], np.multiply([0, 0.3, 0.6], is_matched))


@pytest.mark.parametrize(("record", "expected"), [(BOTH_INDELS, [0, 1, 2]), (DELETION, [0, 0, 0])])
def test_allele_order_of_the_snps_distinguishes_an_insertion_from_a_deletion(tmp_path, record, expected):
    rows = "".join(f"1 {index} G A 1\n" for index in range(1, 9))
    weights = write_input(tmp_path, f"chr pos effect_allele other_allele weight\n{rows}1 50 ATT A 1\n")
    assert (
        run_score(tmp_path, [weights], write_vcf(tmp_path, [*SNPS, record])).iloc[:, 0].tolist() == expected
    )


def test_every_score_of_a_file_is_written_for_every_sample_that_is_not_withdrawn(tmp_path, genotypes):
    path = tmp_path / "multi.txt"
    path.write_text("SNP A1 SCORE_1 SCORE_2\nrs11 G 1 0\nrs2 T 10 -3\n")
    assert run_score(tmp_path, [path], genotypes).to_dict() == {
        "multi.SCORE_1": {"11": 20, "13": 12},
        "multi.SCORE_2": {"11": -6, "13": -3},
    }
    assert run_score(tmp_path, [path], genotypes, columns=["score=SCORE_2"])["multi"].tolist() == [-6, -3]


@pytest.mark.parametrize("name", ["scores.tsv", "height.matching.tsv.gz"])
def test_only_unmodified_outputs_are_replaced(tmp_path, genotypes, name):
    weights, path, phenotypes = tmp_path / "height.txt", tmp_path / name, "IID\theight\n11\t170\n"
    for weight in (1, 2):
        weights.write_text(f"rs1 G {weight}\n")
        assert run_score(tmp_path, [weights], genotypes, logs=tmp_path)["height"].tolist() == [0, 2 * weight]
    path.write_text(phenotypes)
    with pytest.raises(InputError, match="would be overwritten"):
        run_score(tmp_path, [weights], genotypes, logs=tmp_path)
    assert path.read_text() == phenotypes
