import numpy as np
import pandas as pd
import pytest

from prsflow.core.errors import InputError
from tests.harmonization.support import create_ag_cohort, create_called_genotypes, load_weights


@pytest.fixture
def genotypes():
    return create_ag_cohort(8)


@pytest.mark.parametrize(
    "text",
    [
        "rs1 A 0.5\nrs2 G -2\n",
        "rs1\tA\t0.5\t\nrs2\tG\t-2\t\n",
        "rs1,A,0.5\r\n\r\nrs2,G,-2\r\n",
        "\ufeffrs1;a;0,5\nrs2;g;-2\n",
        "SNP A1 BETA\nrs1 A 0.5\nrs2 G -2\n",
        "name\tcounted\tmy score\nrs1\tA\t0.5\nrs2\tG\t-2\n",
        "My weights\n\nEFFECT_WEIGHT,RSID,Effect_Allele\n0.5,rs1,A\n-2,rs2,G\n",
        f"SNP A1 OR\nrs1 A {np.exp(0.5)}\nrs2 G {np.exp(-2)}\n",
        "1 rs1 1000 A G 0.5\n1 rs2 2000 G A -2\n",
    ],
)
def test_plain_weights_are_parsed_in_common_dialects(tmp_path, genotypes, text):
    np.testing.assert_allclose(
        load_weights(tmp_path, text, genotypes).weights.by_dosage, [[0, 0.5, 1], [-4, -2, 0]]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SNP A1 OR\nrs1 A -0.5\n", "column 'OR': -0.5 is negative"),
        ("SNP A1 BETA\nrs1 A 0.5\nrs2 A O.3\n", "column 'BETA': 'O.3' is not a number"),
        ("SNP REF ALT BETA\nrs1 A G 1\n", "no column effect_allele"),
        ("rs1 A inf\n", "a weight is infinite"),
        ("rs1 A O.5\nrs2 A 1\n", "'O.5' is not a number"),
        ("SNP A1 P\nrs1 A 0.01\n", "no column effect_weight"),
        ("rsID effect_allele other_allele\nrs1 A G\n", "no column effect_weight"),
        ("rsID effect_allele effect_weight\n", "no variants"),
        ("rsID effect_allele effect_weight is_dominant\nrs1 A 1 maybe\n", "'maybe' is not valid"),
    ],
)
def test_invalid_weights_raise_with_the_cause(tmp_path, genotypes, text, message):
    with pytest.raises(InputError, match=message):
        load_weights(tmp_path, text, genotypes)


def read_with_pandas(path):
    """Parse the file with pandas, using the columns that the PGS Catalog's documentation specifies."""
    table = pd.read_table(path, comment="#", dtype={"chr_name": str, "hm_chr": str})
    chromosome = table.get("hm_chr", table.get("chr_name", pd.Series("0", table.index))).fillna("0")
    position = table.get("hm_pos", table.get("chr_position", pd.Series(0, table.index))).fillna(0)
    return table.assign(chromosome=chromosome, position=position.astype(int))


@pytest.mark.parametrize(
    ("name", "min_match_count"),
    [
        ("PGS000001.txt.gz", 77),
        ("PGS000001_hmPOS_GRCh37.txt.gz", 77),
        ("PGS000001_hmPOS_GRCh38.txt.gz", 76),
        ("PGS000802_hmPOS_GRCh37.txt", 19),
        ("PGS004255_hmPOS_GRCh38.txt.gz", 30),
        ("complex_variants_PGS000021.txt", 25),
        ("custom_no_oa.txt", 1),
        ("normalised_PGS001229_hmPOS_GRCh38.txt.gz", 51_000),
    ],
)
def test_real_scoring_files_assign_weights_to_the_effect_allele(tmp_path, public_data, name, min_match_count):
    path = public_data / "scoring_files" / name
    table = read_with_pandas(path)
    ids = table.get("rsID", pd.Series(".", table.index)).fillna(".").where(table["position"] == 0, ".")
    table = table.assign(id=ids)[(ids != ".") | (table["position"] > 0)]
    table = table.assign(other_allele=table.get("other_allele", "N"))
    # The genotypes count the other allele, so every weight must be realigned.
    genotypes = create_called_genotypes(
        table["id"], table["chromosome"], table["position"], table["other_allele"], table["effect_allele"]
    )
    if "dosage_0_weight" in table:
        expected = table[["dosage_2_weight", "dosage_1_weight", "dosage_0_weight"]].to_numpy()
    else:
        dominant, recessive = (table.get(f"is_{kind}", False) for kind in ("dominant", "recessive"))
        weight = table["effect_weight"]
        expected = np.column_stack(
            [weight * (2 - (dominant | recessive)), weight * (1 - recessive), 0 * weight]
        )
    # Y is haploid, so a call that is stored as two copies is one.
    expected = expected / np.where(table["chromosome"] == "Y", 2, 1)[:, None]
    weights = load_weights(tmp_path, path, genotypes).weights
    assert len(weights) >= min_match_count
    np.testing.assert_allclose(weights.by_dosage, expected[weights.variant_indices])


def test_haplotypes_count_as_unmatched_weight(tmp_path, public_data):
    path = public_data / "scoring_files" / "complex_variants_PGS000021.txt"
    table = read_with_pandas(path).dropna(subset="rsID").assign(other_allele="N")
    columns = ["rsID", "chromosome", "position", "effect_allele", "other_allele"]
    with pytest.raises(
        InputError, match=r"75.8% by count and 3.4% by weight.*haplotype or an interaction: 8"
    ):
        load_weights(
            tmp_path, path, create_called_genotypes(*(table[name] for name in columns)), min_coverage=0.75
        )


@pytest.mark.parametrize(
    "text",
    [
        "chr pos rsid a0 a1 beta beta_se n_eff beta_auto\n"
        "1 1000 rs1 G A 9 1 50 0.5\n1 2000 rs2 A G 7 1 50 -2\n",
        "Id Name Chrom Position A1 A2 A1Frq A1Effect SE PIP LastSampleEff\n"
        "0 rs1 0 0 A G 0.3 0.5 1 0.1 0\n1 rs2 0 0 G A 0.3 -2 1 0.1 0\n",
        "chrom pos sid nt1 nt2 raw_beta ldpred_inf_beta\nchrom_1 1000 . A G 9 0.5\nchrom_1 2000 . G A 7 -2\n",
        "SNP A1 BETA SE PIP BETAlast\nrs1 A 0.5 1 1 0\nrs2 G -2 1 1 0\n",
        "SNP A1 A2 BETA OR P\nrs1 A G 0.5 1.6 1\nrs2 G A -2 0.1 1\n",
        "rs1 A G 0.5\nrs2 G A -2\n",
        "1-1000-G-A A 0.5\nchr1_2000_G_A G -2\n",
        "rs1:G:A A 0.5\nrs2_G_A G -2\n",
        "#weight_type=OR\nrsID effect_allele effect_weight\nrs1 A 0.5\nrs2 G -2\n",
    ],
)
def test_output_of_other_tools_gives_the_final_weights(tmp_path, genotypes, text):
    weights = load_weights(tmp_path, text, genotypes).weights
    assert weights.variant_indices.tolist() == [0, 1]
    np.testing.assert_allclose(weights.by_dosage, [[0, 0.5, 1], [-4, -2, 0]])


@pytest.mark.parametrize(
    ("weight_type", "name", "values", "expected_scale"),
    [
        ("OR", "effect_weight", [2.0, 0.5], "ratio"),
        ("Hazard Ratio", "effect_weight", [1.1, 1.3, 1.05], "ratio"),
        ("OR", "effect_weight", [0.1, 0.3, 1.2], "linear"),
        ("OR", "effect_weight", [0.6, 0.7, 0.75], None),
        ("log(OR)", "effect_weight", [1.1, 1.3, 0.9], "linear"),
        ("NR", "effect_weight", [1.1, 1.3, 0.9], None),
        ("", "beta", [1.1, 1.3, 1.05], None),
        ("", "beta", [0.1, 0.3, 1.2], "linear"),
        ("", "weight", [1, 1, 2], "linear"),
        ("", "OR", [1.1, 1.3, 0.9], "ratio"),
        ("", "OR", [0.1, 0.3, 0.05], None),
    ],
)
def test_scale_follows_the_declaration_and_the_values(
    tmp_path, genotypes, weight_type, name, values, expected_scale
):
    rows = "".join(f"rs{index} A {value}\n" for index, value in enumerate(values, 1))
    text = f"#weight_type={weight_type}\nrsID effect_allele {name}\n{rows}"
    if expected_scale is None:
        with pytest.raises(InputError, match=f"odds_ratio: {name}.*effect_weight: {name}"):
            load_weights(tmp_path, text, genotypes)
    for scale, role, expected in [
        ("ratio", "odds_ratio", np.log(values)),
        ("linear", "effect_weight", values),
    ]:
        columns = {} if scale == expected_scale else {role: name}
        weights = load_weights(tmp_path, text, genotypes, columns=columns).weights
        np.testing.assert_allclose(weights.by_dosage[:, 1], expected)


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("SNP A1 beta my_weight\nrs1 A 9 0.3\n", {"effect_weight": "my_weight"}, "any of the columns"),
        ("SNP A1 SCORE_1 SCORE_2\nrs1 A 9 0.3\nrs2 A 1 0\n", {"score": "SCORE_2"}, "holds 2 scores"),
        ("SNP A1 BETA accession\nrs1 A 9 x\nrs1 A 0.3 y\n", {"score": "y"}, "holds 2 scores"),
        ("SNP REF ALT BETA\nrs1 G A 0.3\n", {"effect_allele": "alt"}, "effect_allele: NAME"),
        ("SNP CHR BP A1 A2 FRQ BETA SE P\nrs1 1 1000 G A 0.3 0.3 1 1\n", {"effect_allele": "A2"}, "Munge"),
        ("SNP A1 A2 FRQ BETA\nrs1 A G 0.3 0.3\n", {"effect_allele": "A1"}, "Munge"),
        ("SNP A1 A2 BETA_A2\nrs1 G A 0.3\n", {"effect_allele": "A2"}, "effect_allele: NAME"),
        ("rs1 A 1.35\nx A 1.1\ny A 0.9\n", {"odds_ratio": "column 3"}, "odds_ratio: column 3"),
    ],
)
def test_ambiguous_columns_raise_until_they_are_named(tmp_path, genotypes, text, columns, message):
    with pytest.raises(InputError, match=message):
        load_weights(tmp_path, text, genotypes)
    weights = load_weights(tmp_path, text, genotypes, columns=columns).weights
    np.testing.assert_allclose(weights.by_dosage, [[0, 0.3, 0.6]], atol=1e-3)


def test_file_with_fewer_rows_than_declared_is_rejected(tmp_path, genotypes):
    with pytest.raises(InputError, match="declares 2 variants, but the file has 1"):
        load_weights(tmp_path, "#variants_number=2\nrsID effect_allele effect_weight\nrs1 A 1\n", genotypes)
