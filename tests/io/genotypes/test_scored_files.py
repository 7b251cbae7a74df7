"""Score files modelled on users' reports, from the genotype file to the output table."""

from pathlib import Path

import pandas as pd
import pytest

from prsflow.cli.score import score_files
from prsflow.core.errors import InputError
from prsflow.domain.settings import DEFAULT_GENOTYPE_OPTIONS

CASES = Path(__file__).parent / "cases"


@pytest.fixture
def score_case(tmp_path):
    sequence = ["A"] * 30_000
    for line in (CASES / "vcf-per-sample/p1.vcf").read_text().splitlines():
        if not line.startswith("#"):
            _, position, _, ref, *_ = line.split()
            sequence[int(position) - 1] = ref
    (tmp_path / "reference.fa").write_text(f">1\n{''.join(sequence)}\n")

    def compute_scores(directory, names, weights="w.txt", has_fasta=False, missing_calls=None):
        fasta = str(tmp_path / "reference.fa") if has_fasta else None
        options = DEFAULT_GENOTYPE_OPTIONS.model_copy(update={"fasta": fasta, "missing_calls": missing_calls})
        patterns, output = [str(CASES / directory / name) for name in names.split()], tmp_path / "scores.tsv"
        settings = {
            "min_coverage": 0.75,
            "genome_build": None,
            "logs": None,
            "threads": 1,
            "options": options,
        }
        score_files([str(CASES / directory / weights)], patterns, output, **settings)
        return pd.read_csv(output, sep="\t", index_col="IID").iloc[:, 0].to_dict()

    return compute_scores


@pytest.mark.parametrize(
    ("directory", "names", "settings", "expected"),
    [
        ("cattle", "cow.vcf", {"weights": "cow.txt"}, {"a": 20, "b": 111, "c": 202}),
        ("chrx-fewer-samples", "c{chrom}.vcf", {}, {"a_1": 210, "b_2": 121}),
        ("vcf-per-sample", "p1.vcf p2.vcf", {}, {"P1": 0.56, "P2": 0.47}),
        ("gvcf", "g.vcf", {}, {"P1": 0.56}),
        ("gvcf", "star.vcf", {"weights": "w1.txt"}, {"P1": 0.56}),
        ("gvcf", "blocks.vcf", {"has_fasta": True}, {"P1": 0.56}),
        ("wgs-variants-only", "g.vcf", {"has_fasta": True}, {"P1": 0.56}),
        ("wgs-variants-only", "half.vcf", {"has_fasta": True}, {"P1": 0.47}),
    ],
)
def test_scores_equal_the_sums_over_the_true_genotypes(score_case, directory, names, settings, expected):
    assert score_case(directory, names, **settings) == pytest.approx(expected)


def test_merged_calls_read_as_reference_give_the_true_scores(score_case):
    assert score_case("wgs-merged", "g.vcf", missing_calls="reference") == score_case(
        "wgs-merged", "truth.vcf"
    )


@pytest.mark.parametrize(
    ("directory", "name", "message"),
    [
        ("gvcf", "blocks.vcf", "`fasta`"),
        ("wgs-variants-only", "g.vcf", "`fasta`"),
        ("wgs-variants-only", "half.vcf", "`fasta`"),
        ("wgs-merged", "g.vcf", "`missing_calls`"),
        ("bgen-allele-count", "damaged.bgen", "32,514 alleles"),
    ],
)
def test_undetermined_genotypes_stop_the_command(score_case, directory, name, message):
    with pytest.raises(InputError, match=message):
        score_case(directory, name)
