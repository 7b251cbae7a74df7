import numpy as np
import pandas as pd
import pytest

from prsflow.core.errors import InputError
from prsflow.domain.genome import HUMAN
from prsflow.harmonization.inputs import create_variant_filter
from prsflow.scoring.scores import compute_scores
from tests.harmonization.support import (
    create_called_genotypes,
    create_cohort,
    create_gwas_table,
    create_scoring_file_input,
    create_sumstats_input,
    create_weights_table,
    load_sumstats,
    load_weights,
    write_input,
)

ALLELES = ["effect_allele", "other_allele"]


def flip_strands(table, rows):
    table = table.copy()
    complement = str.maketrans("ACGT", "TGCA")
    table.loc[rows, ALLELES] = table.loc[rows, ALLELES].map(lambda text: text.translate(complement)[::-1])
    return table


def permute_representation(table, effect, random, unswapped_rows=()):
    swap, flip, lower = random.random((3, len(table))) < random.random((3, 1))
    swap[list(unswapped_rows)] = False
    table = flip_strands(table, flip)
    table.loc[swap, ALLELES] = table.loc[swap, ALLELES[::-1]].to_numpy()
    table.loc[swap, effect] *= -1
    if "effect_allele_frequency" in table:
        table.loc[swap, "effect_allele_frequency"] = 1 - table["effect_allele_frequency"]
    table.loc[lower, ALLELES] = table.loc[lower, ALLELES].map(str.lower)
    return table.iloc[random.permutation(len(table))].rename(columns=random.choice([str.upper, str.lower]))


def get_slopes(harmonized):
    by_dosage = harmonized.weights.by_dosage
    return dict(
        zip(harmonized.weights.variant_indices.tolist(), by_dosage[:, 1] - by_dosage[:, 0], strict=True)
    )


def get_expected_slopes(table):
    return pytest.approx(table["effect_weight"].to_dict())


@pytest.fixture
def multiallelic_cohort():
    """A cohort whose first variants are two indels and a triallelic site."""
    return create_cohort(
        effect_allele=["AT", "C", "A", "C"],
        other_allele=["A", "CTTTTTTTTTTG", "G", "A"],
        position=[1000, 2000, 3000, 3000],
    )


@pytest.mark.parametrize("seed", range(8))
def test_ranking_is_invariant_to_row_order_allele_swaps_strand_and_case(tmp_path, multiallelic_cohort, seed):
    table = create_weights_table(multiallelic_cohort)
    expected = table["effect_weight"].to_numpy() @ multiallelic_cohort.read(np.arange(len(table))).to_dense()
    # At the triallelic site a weight on REF is not minus a weight on one ALT, so its weights stay on ALT.
    table.loc[2, [*ALLELES, "effect_weight"]] = ["G", "A", -table["effect_weight"][2]]
    harmonized = load_weights(
        tmp_path,
        permute_representation(table, "effect_weight", np.random.default_rng(seed), unswapped_rows=[2, 3]),
        multiallelic_cohort,
    )
    scores = compute_scores(multiallelic_cohort, [harmonized.weights], 1)[:, 0]
    assert np.array_equal(np.argsort(scores), np.argsort(expected))
    assert np.ptp(scores - expected) < 1e-8


@pytest.mark.parametrize("seed", range(4))
def test_statistics_are_invariant_to_row_order_allele_swaps_strand_and_case(
    tmp_path, multiallelic_cohort, seed
):
    table = create_gwas_table(multiallelic_cohort)
    statistics = load_sumstats(
        tmp_path, permute_representation(table, "beta", np.random.default_rng(seed)), multiallelic_cohort
    ).statistics
    assert statistics["variant_index"].tolist() == list(range(len(table)))
    np.testing.assert_allclose(statistics["beta"], table["beta"])
    np.testing.assert_allclose(statistics["z"], table["beta"] / table["standard_error"])
    np.testing.assert_allclose(statistics["frequency"], table["effect_allele_frequency"])


@pytest.mark.parametrize(
    "transform",
    [
        lambda table: table.drop(columns="rsID"),
        lambda table: table.drop(columns=["chr_name", "chr_position"]),
        lambda table: table.assign(rsID=".", chr_name="chr" + table["chr_name"]),
        lambda table: table.assign(rsID=".", chr_name=table["chr_name"].replace("X", "23")),
        lambda table: table.assign(rsID=table["rsID"].str.upper(), chr_position="NA"),
        lambda table: table.iloc[:, 3:].assign(
            rsID="chr" + table["chr_name"] + ":" + table["chr_position"].astype(str)
        ),
        lambda table: table.iloc[:, 3:].assign(
            SNP=table["chr_name"] + "_" + table["chr_position"].astype(str) + "_A_G"
        ),
        lambda table: table.drop(columns="other_allele"),
    ],
)
def test_every_id_and_locus_notation_matches(tmp_path, transform):
    genotypes = create_cohort(20, chromosome=["X", "X", "11"])
    table = create_weights_table(genotypes)
    assert get_slopes(load_weights(tmp_path, transform(table), genotypes)) == get_expected_slopes(table)


def test_x_matches_the_pseudoautosomal_region(tmp_path):
    genotypes = create_cohort(2, chromosome=["XY", "X"])
    table = create_weights_table(genotypes).assign(rsID=".", chr_name="chrX")
    assert get_slopes(load_weights(tmp_path, table, genotypes)) == get_expected_slopes(table)


def test_rsids_without_cohort_rsids_raise_with_the_cause(tmp_path):
    genotypes = create_cohort(20, id=["."] * 20)
    with pytest.raises(InputError, match=r"rs1, are not in the genotypes.*harmonised"):
        load_weights(tmp_path, "rs1 A 0.5\nrs2 G 0.1\n", genotypes)


def test_duplicate_or_missing_ids_are_not_mismatched(tmp_path):
    genotypes = create_cohort(
        20, id=["rs1", "rs1", ".", "."], effect_allele=["A"] * 4, other_allele=["G"] * 4
    )
    table = create_weights_table(genotypes)
    assert get_slopes(load_weights(tmp_path, table, genotypes)) == get_expected_slopes(table)
    by_id = load_weights(tmp_path, table.drop(columns=["chr_name", "chr_position"]), genotypes)
    assert by_id.log["status"][:5].tolist() == ["several_fit"] * 2 + ["no_location"] * 2 + ["matched"]


def test_equal_duplicates_are_retained_once_and_conflicting_duplicates_are_excluded(tmp_path):
    genotypes = create_cohort(20)
    table = create_weights_table(genotypes)
    harmonized = load_weights(
        tmp_path, pd.concat([table, table[:1], table[1:2].assign(effect_weight=9)]), genotypes
    )
    assert get_slopes(harmonized) == get_expected_slopes(table.drop(1))
    assert harmonized.log["status"][[0, 1, 20, 21]].tolist() == [
        "matched",
        "conflicting",
        "repeated",
        "conflicting",
    ]


def test_insertion_and_deletion_with_the_same_alleles_are_not_mismatched(tmp_path):
    genotypes = create_cohort(20, position=[5, 5], effect_allele=["AT", "A"], other_allele=["A", "AT"])
    table = create_weights_table(genotypes)
    assert get_slopes(load_weights(tmp_path, table.assign(rsID="."), genotypes)) == get_expected_slopes(table)
    mixed = table.copy()
    mixed.loc[:9, ALLELES] = table.loc[:9, ALLELES[::-1]].to_numpy()
    mixed.loc[:9, "effect_weight"] *= -1
    assert get_slopes(load_weights(tmp_path, mixed, genotypes)) == get_expected_slopes(table)
    assert get_slopes(load_weights(tmp_path, mixed.assign(rsID="."), genotypes)) == get_expected_slopes(
        table[2:]
    )


def test_single_allele_common_to_unrelated_variants_is_ambiguous(tmp_path):
    genotypes = create_cohort(3, position=[5, 5], effect_allele=["A", "TC"], other_allele=["T", "T"])
    text = "chr_name chr_position effect_allele effect_weight\n1 5 T 1\n1 5 A 2\n"
    assert load_weights(tmp_path, text, genotypes).log["status"].tolist() == ["several_fit", "matched"]


def test_invalid_variants_are_counted_and_the_rest_are_matched(tmp_path):
    genotypes = create_cohort(
        20,
        chromosome=["0", "1", "1"],
        position=[7, 0, -3],
        id=["."] * 3,
        effect_allele=["A", "A", "A", "0", "G"],
        other_allele=["G", "G", "G", "0", "G"],
    )
    table = create_weights_table(genotypes)
    harmonized = load_weights(tmp_path, table, genotypes)
    assert get_slopes(harmonized) == get_expected_slopes(table[5:])
    assert harmonized.tables["flow"][["lost", "left"]].to_numpy().tolist() == [[0, 20], [2, 18], [3, 15]]


def test_unobserved_allele_coded_as_0_matches(tmp_path):
    genotypes = create_cohort(2, effect_allele=["0", "0"], other_allele=["G", "G"])
    harmonized = load_weights(tmp_path, "SNP A1 A2 BETA\nrs1 A G 1\nrs2 G A 1\n", genotypes)
    assert harmonized.weights.by_dosage.tolist() == [[0, 1, 2], [2, 1, 0]]


@pytest.fixture
def palindromic_cohort():
    """Forty A/T variants, followed by non-palindromic variants."""
    return create_cohort(effect_allele=["A"] * 40, other_allele=["T"] * 40)


def test_palindromic_variants_are_retained_without_strand_flips(tmp_path, palindromic_cohort):
    table = create_weights_table(palindromic_cohort)
    assert get_slopes(load_weights(tmp_path, table, palindromic_cohort)) == get_expected_slopes(table)


def test_one_strand_flip_excludes_palindromic_variants_without_frequencies(tmp_path, palindromic_cohort):
    table = create_weights_table(palindromic_cohort)
    harmonized = load_weights(tmp_path, flip_strands(table, [100]), palindromic_cohort)
    assert get_slopes(harmonized) == get_expected_slopes(table[40:])
    assert set(harmonized.log["status"][:40]) == {"strand_unknown"}


def test_frequency_resolves_palindromic_variants_with_low_maf(tmp_path, palindromic_cohort):
    true_frequency = palindromic_cohort.variants["true_frequency"]
    table = create_weights_table(palindromic_cohort).assign(allelefrequency_effect=true_frequency)
    slopes = get_slopes(load_weights(tmp_path, flip_strands(table, table.index[::2]), palindromic_cohort))
    assert slopes == get_expected_slopes(table.loc[list(slopes)])
    distance = (true_frequency[:40] - 0.5).abs()
    assert set(distance.index[distance > 0.2]) <= slopes.keys()
    assert not set(distance.index[distance < 0.1]) & slopes.keys()


def test_minor_allele_frequencies_do_not_resolve_strands(tmp_path, palindromic_cohort):
    true_frequency = palindromic_cohort.variants["true_frequency"]
    table = create_weights_table(palindromic_cohort).assign(
        allelefrequency_effect=np.minimum(true_frequency, 1 - true_frequency)
    )
    assert get_slopes(
        load_weights(tmp_path, flip_strands(table, [100]), palindromic_cohort)
    ) == get_expected_slopes(table[40:])


@pytest.mark.parametrize("shift", [1000, 77])
def test_build_mismatch_matches_by_rsid_or_raises(tmp_path, shift):
    genotypes = create_cohort()
    table = create_weights_table(genotypes)
    table["chr_position"] += shift  # By 1,000, each row has the position of the next variant.
    harmonized = load_weights(tmp_path, table, genotypes)
    assert get_slopes(harmonized) == get_expected_slopes(table)
    assert "genome_build_mismatch" in [diagnostic.code for diagnostic in harmonized.tables.diagnostics]
    with pytest.raises(InputError, match="builds differ"):
        load_weights(tmp_path, table.drop(columns="rsID"), genotypes)


@pytest.mark.parametrize("dropped", [["rsid"], ["rsid", "other_allele"]])
def test_sumstats_build_mismatch_without_rsids_raises(tmp_path, dropped):
    genotypes = create_cohort()
    table = create_gwas_table(genotypes).drop(columns=dropped)
    table["base_pair_location"] += np.where(table.index % 5, 77, 1000)
    with pytest.raises(InputError, match="builds differ"):
        load_sumstats(tmp_path, table, genotypes)


def test_declared_build_mismatch_disables_matching_by_position(tmp_path):
    genotypes = create_cohort(20)
    table = create_weights_table(genotypes).drop(columns="rsID")
    assert (
        len(load_weights(tmp_path, table, genotypes, "#genome_build=hg19\n", genome_build="GRCh37").weights)
        == 20
    )
    with pytest.raises(InputError, match="in GRCh37 and the genotypes are in GRCh38"):
        load_weights(tmp_path, table, genotypes, "#genome_build=hg19\n", genome_build="GRCh38")


def test_variant_filter_selects_every_matchable_variant(tmp_path):
    genotypes = create_cohort(30)
    weights = write_input(
        tmp_path, create_weights_table(genotypes)[:5][["rsID", "effect_allele", "effect_weight"]]
    )
    sumstats = write_input(tmp_path, create_gwas_table(genotypes)[20:].drop(columns="rsid"))
    variant_filter = create_variant_filter(
        sumstats=[create_sumstats_input(sumstats)], scoring_files=[create_scoring_file_input(weights)]
    )
    assert np.flatnonzero(variant_filter(genotypes.variants, HUMAN)).tolist() == [*range(5), *range(20, 30)]


def test_matches_agree_with_pgscatalog_match_except_for_palindromic_variants(tmp_path, public_data):
    directory = public_data / "matching"
    pvar = pd.read_table(directory / "good_match.pvar")
    genotypes = create_called_genotypes(pvar["ID"], pvar["#CHROM"], pvar["POS"], pvar["ALT"], pvar["REF"])
    reference_log = pd.read_csv(directory / "pgscatalog_match_log.csv.gz").query("best_match")
    with pytest.raises(InputError, match="holds 2 scores"):
        load_weights(tmp_path, directory / "good_match_scorefile.txt", genotypes)
    for accession, table in pd.read_table(directory / "good_match_scorefile.txt").groupby("accession"):
        log = load_weights(tmp_path, table, genotypes).log
        expected = (
            reference_log[reference_log["accession"] == accession].set_index("row_nr").loc[table["row_nr"]]
        )
        is_matched = (expected["match_status"] == "matched") | expected["ambiguous"]
        assert (log["status"] == "matched").tolist() == is_matched.tolist()
        assert log["genotype_id"].tolist() == expected["ID"].tolist()
        assert log["swapped"].tolist() == (expected["matched_effect_allele"] == expected["REF"]).tolist()
        assert log["ambiguous"].tolist() == expected["ambiguous"].tolist()
        assert log["flipped"].tolist() == expected["match_flipped"].tolist()


@pytest.mark.parametrize(("frequency", "status"), [(0.9, "matched"), (0.1, "opposite_indel")])
def test_frequency_distinguishes_an_insertion_from_a_deletion(tmp_path, frequency, status):
    counts = [[1] * 20 + [0] * 80, [1] * 100]
    genotypes = create_called_genotypes(["."] * 2, ["1"] * 2, [5, 9], ["A", "A"], ["ATT", "G"], counts)
    text = f"chr pos effect_allele other_allele weight eaf\n1 5 ATT A 1 {frequency}\n1 9 A G 1 0.5\n"
    assert load_weights(tmp_path, text, genotypes).log["status"][0] == status
