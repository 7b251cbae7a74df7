"""Indels without a shared ID, in files whose effect allele is sometimes REF and sometimes ALT."""

import numpy as np
import pytest

from prsflow.domain.settings import DEFAULT_GENOTYPE_OPTIONS
from tests.cli.support import run_score, write_vcf
from tests.harmonization.support import (
    create_called_genotypes,
    create_cohort,
    create_gwas_table,
    load_sumstats,
    load_weights,
    write_input,
)

# Positions 1 to 8 are SNPs. A repeat of CA follows the G at 12, and TT follows the A at 22 but not at 26.
SEQUENCE = "AAAAAAAA" + "TCTG" + "CACACA" + "TGCATTGACGGC"
HEADER = "rsID chr pos effect_allele other_allele weight eaf\n"


@pytest.fixture
def fasta(tmp_path):
    path = tmp_path / "reference.fa"
    path.write_text(f">chr1\n{SEQUENCE.lower()}\n")
    return str(path)


def get_indel_status(directory, record, row, sample_count=100, snp_id=".", swapped_count=0, **settings):
    """`record` is the ID, position, REF and ALT of a variant whose ALT has the frequency 0.1."""
    variant_id, position, ref, alt = record.split()
    snps = [("A", "G") if index < swapped_count else ("G", "A") for index in range(8)]
    counts = np.tile(np.arange(sample_count) % 5 == 0, (9, 1))
    genotypes = create_called_genotypes(
        ["."] * 8 + [variant_id],
        ["1"] * 9,
        [*range(1, 9), int(position)],
        *zip(*snps, (alt, ref), strict=True),
        counts,
    )
    rows = [f"{snp_id.format(index)} 1 {index} {('G A', 'A G')[index % 2]} 1 NA\n" for index in range(1, 9)]
    return load_weights(directory, f"{HEADER}{''.join(rows)}{row}\n", genotypes, **settings).log["status"][8]


@pytest.mark.parametrize(
    ("record", "row", "settings", "expected"),
    [
        (". 22 ATT A", ". 1 22 A ATT 1 NA", {}, "ambiguous_indel"),
        (". 22 ATT A", ". 1 22 ATT A 1 NA", {}, "ambiguous_indel"),
        (". 22 A ATT", ". 1 21 CATT CA 1 NA", {}, "ambiguous_indel"),
        ("rs9 22 ATT A", "rs9 1 22 ATT A 1 NA", {}, "matched"),
        ("rs9 22 ATT A", "rs10 1 22 A ATT 1 NA", {}, "opposite_indel"),
        (". 22 ATT A", ". 1 22 A ATT 1 0.1", {}, "matched"),
        (". 22 ATT A", ". 1 22 ATT A 1 0.9", {}, "matched"),
        (". 22 ATT A", ". 1 22 A ATT 1 0.9", {}, "opposite_indel"),
        (". 22 ATT A", ". 1 22 A ATT 1 0.45", {}, "ambiguous_indel"),
        (". 22 ATT A", ". 1 22 A ATT 1 0.9", {"sample_count": 1}, "ambiguous_indel"),
        ("rs9 22 ATT A", "1:22:ATT:A 1 22 A ATT 1 NA", {}, "matched"),
        ("rs9 22 ATT A", "1:22:A:ATT 1 22 A ATT 1 NA", {}, "ambiguous_indel"),
        ("rs9 22 ATT A", "1:22:ATT:A 1 22 ATT A 1 NA", {"snp_id": "1:{}:A:G"}, "matched"),
        ("rs9 22 ATT A", "1:22:A:ATT 1 22 A ATT 1 NA", {"snp_id": "1:{}:A:G"}, "opposite_indel"),
        (
            "rs9 22 ATT A",
            "1:22:ATT:A 1 22 A ATT 1 NA",
            {"snp_id": "1:{}:A:G", "swapped_count": 4},
            "ambiguous_indel",
        ),
    ],
)
def test_indel_matches_only_with_evidence_of_its_direction(tmp_path, record, row, settings, expected):
    assert get_indel_status(tmp_path, record, row, **settings) == expected


@pytest.mark.parametrize("alleles", ["A ATT", "ATT A"])
@pytest.mark.parametrize(("position", "expected"), [(26, "matched"), (22, "ambiguous_indel")])
def test_fasta_confirms_an_insertion_where_no_deletion_is_possible(
    tmp_path, fasta, alleles, position, expected
):
    record, row = f". {position} A ATT", f". 1 {position} {alleles} 1 NA"
    assert get_indel_status(tmp_path, record, row, fasta=fasta) == expected


def test_fasta_of_another_build_confirms_nothing(tmp_path):
    path = write_input(tmp_path, f">1\n{'C' * 8}{SEQUENCE[8:]}\n")
    assert get_indel_status(tmp_path, ". 26 A ATT", ". 1 26 ATT A 1 NA", fasta=str(path)) == "ambiguous_indel"


def test_columns_named_ref_and_alt_confirm_a_lone_indel(tmp_path):
    genotypes = create_called_genotypes(["."], ["1"], [5], ["AT"], ["A"])
    columns = {"effect_allele": "ALT", "other_allele": "REF"}
    harmonized = load_weights(tmp_path, "chr pos REF ALT weight\n1 5 A AT 1\n", genotypes, columns=columns)
    assert harmonized.log["status"].tolist() == ["matched"]


@pytest.mark.parametrize("evidence", ["none", "frequency", "REF"])
def test_statistics_of_an_unconfirmed_indel_require_evidence(tmp_path, evidence):
    genotypes = create_cohort(effect_allele=["A", "AT"], other_allele=["G", "A"])
    table = create_gwas_table(genotypes).assign(rsid=".")
    ref, alt = table["other_allele"].copy(), table["effect_allele"].copy()
    table.loc[::2, ["effect_allele", "other_allele"]] = np.column_stack([ref, alt])[::2]
    table.loc[::2, "effect_allele_frequency"] = 1 - table["effect_allele_frequency"]
    if evidence != "frequency":
        table = table.drop(columns="effect_allele_frequency")
    if evidence == "REF":
        table = table.drop(columns="other_allele").assign(REF=ref, ALT=alt)
        table = table.rename(columns={"rsid": "ID", "effect_allele": "A1", "n": "OBS_CT"})
    expected = "ambiguous_indel" if evidence == "none" else "matched"
    assert load_sumstats(tmp_path, table, genotypes).log["status"][1] == expected


# `bcftools norm` converts each deletion to 12 GCA G, and each insertion to 12 G GCA.
DELETIONS = ["12 GCA G", "13 CAC C", "16 ACA A", "17 CAT T", "14 ACACAT ACAT"]
INSERTIONS = ["12 G GCA", "15 C CAC", "18 A ACA"]


@pytest.mark.parametrize(
    ("record", "row", "is_matched"),
    [
        *((DELETIONS[0], row, True) for row in DELETIONS[1:]),
        *((INSERTIONS[0], row, True) for row in INSERTIONS[1:]),
        (DELETIONS[2], DELETIONS[0], True),
        (INSERTIONS[2], INSERTIONS[1], True),
        (DELETIONS[0], INSERTIONS[2], False),
        (INSERTIONS[0], DELETIONS[1], False),
        (INSERTIONS[0], "22 A ACA", False),
    ],
)
def test_fasta_matches_an_indel_in_another_alignment(tmp_path, fasta, record, row, is_matched):
    (position, alleles), (row_position, row_alleles) = record.split(" ", 1), row.split(" ", 1)
    records = [f"1 {index} . A G 0/0 0/0 0/0" for index in range(1, 9)]
    vcf = write_vcf(tmp_path, [*records, f"1 {position} . {alleles} 0/0 0/1 1/1"])
    rows = "".join(f"1 {index} A G 0\n" for index in range(1, 9))
    weights = write_input(
        tmp_path, f"chr pos other_allele effect_allele weight\n{rows}1 {row_position} {row_alleles} 1\n"
    )
    options = DEFAULT_GENOTYPE_OPTIONS.model_copy(update={"fasta": fasta, "missing_calls": "impute"})
    scores = run_score(tmp_path, [weights], vcf, min_coverage=0, options=options)
    np.testing.assert_allclose(scores.iloc[:, 0], np.multiply([0, 1, 2], is_matched))
