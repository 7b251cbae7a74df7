import gzip
import io

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtri

from prsflow.core.errors import InputError
from prsflow.harmonization.inputs import validate_sumstats
from tests.harmonization.support import (
    create_ag_cohort,
    create_cohort,
    create_gwas_table,
    create_sumstats_input,
    create_uncalled_genotypes,
    load_sumstats,
    write_input,
)

OPTIONAL_COLUMNS = ["n", "effect_allele_frequency"]


@pytest.fixture
def genotypes():
    return create_cohort()


@pytest.fixture
def table(genotypes):
    return create_gwas_table(genotypes)


# In each file, allele G of rs1 has an effect of 0.2 with SE 0.1. The genotypes count A.
FORMAT_EXAMPLES = {
    "GWAS-SSF": "chromosome base_pair_location effect_allele other_allele hazard_ratio standard_error "
    "effect_allele_frequency neg_log_10_p_value\n1 1000 G A 1.2214028 0.1 #NA 1.34199",
    "GWAS Catalog harmonised": "hm_rsid hm_other_allele hm_effect_allele hm_beta effect_allele other_allele "
    "beta standard_error\nrs1 A G 0.2 A G -0.2 0.1",
    "PLINK 1.9": " CHR  SNP BP A1 TEST NMISS OR STAT P\n 1 rs1 1000 G SEX 90 3 9 1e-9\n"
    " 1 rs1 1000 G ADD 90 1.2214028 2 0.0455",
    "PLINK 2": "#CHROM POS ID REF ALT A1 TEST OBS_CT OR LOG(OR)_SE P\n"
    "1 1000 rs1 G A G ADD 90 1.2214028 0.1 0.0455",
    "REGENIE": "CHROM GENPOS ID ALLELE0 ALLELE1 TEST BETA SE LOG10P\n1 1000 . A G ADD 0.2 0.1 1.34199",
    "SAIGE": "CHR POS MarkerID Allele1 Allele2 AC_Allele2 BETA SE p.value\n1 1000 rs1 A G 9 0.2 0.1 0.0455",
    "METAL": "MarkerName Allele1 Allele2 Effect StdErr log(P) Direction\n1:1000 g a 0.2 0.1 -1.34199 ++",
    "BOLT-LMM": "SNP CHR BP GENPOS ALLELE1 ALLELE0 BETA SE P_BOLT_LMM_INF\n. 1 1000 0.3 G A 0.2 0.1 0.0455",
    "fastGWA": "CHR SNP POS A1 A2 N AF1 BETA SE P\n1 rs1 1000 G A 90 0.4 0.2 0.1 0.0455",
    "COJO .ma": "SNP A1 A2 freq b se p N\nrs1 G A 0.4 0.2 0.1 0.0455 90",
    "PGC daner": "SNP A1 A2 FRQ_A_10 FRQ_U_30 OR SE P\nrs1 G A 0.4 0.4 1.2214028 0.1 0.0455",
    "FinnGen": "#chrom pos ref alt rsids mlogp beta sebeta af_alt\n1 1000 A G rs1,rs9 1.34199 0.2 0.1 0.4",
    "GWAS-VCF": "##fileformat=VCFv4.2\n#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT study\n"
    "1 1000 rs1 A G . PASS . SE:ES:LP:AF 0.1:0.2:1.34199",
    "PRS-CS or LDSC": "SNP A1 A2 BETA P\nrs1 G A 0.2 0.0455",
    "a table with named alleles": "rsid EA NEA beta se\nrs1 G A 0.2 0.1",
}


@pytest.mark.parametrize("file_format", FORMAT_EXAMPLES)
def test_every_format_assigns_the_effect_to_its_effect_allele(tmp_path, file_format):
    path = write_input(tmp_path, FORMAT_EXAMPLES[file_format] + "\n")
    harmonized = load_sumstats(tmp_path, path, create_ag_cohort(1, 2))
    statistics = harmonized.statistics[["beta", "standard_error", "z", "neg_log10_p"]]
    np.testing.assert_allclose(statistics, [[-0.2, 0.1, -2, 1.34199]], rtol=1e-4)
    diagnostic = validate_sumstats(create_sumstats_input(path))
    assert (diagnostic.code, diagnostic.fields["file_format"]) == ("external_file_format", file_format)
    assert diagnostic.fields["effect_allele_column"] in FORMAT_EXAMPLES[file_format].split()


@pytest.mark.parametrize("alleles", ["Allele1 Allele2", "REF ALT", "A0 A1", "alleleA alleleB"])
def test_ambiguous_effect_allele_requires_a_column_override(tmp_path, alleles):
    genotypes = create_ag_cohort(1)
    text, (first, second) = f"SNP {alleles} slope SE\nrs1 A G 0.2 0.1\n", alleles.split()
    with pytest.raises(InputError, match="never guessed"):
        load_sumstats(tmp_path, text, genotypes, columns={"beta": "slope"})
    columns = {"effect_allele": second.lower(), "other_allele": first, "beta": "slope"}
    assert load_sumstats(tmp_path, text, genotypes, columns=columns).statistics["beta"].tolist() == [-0.2]


def test_invalid_column_overrides_report_all_errors(tmp_path, genotypes, table):
    with pytest.raises(InputError, match=r"(?s)Did you mean 'effect_allele'.*no column 'bta'"):
        load_sumstats(tmp_path, table, genotypes, columns={"efect_allele": "x", "beta": "bta"})


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda table: table.rename(columns={"beta": "OR"}), "column 'OR': .* is negative"),
        (lambda table: table.assign(beta=np.exp(table["beta"])), "ratios and not betas"),
        (lambda table: table.assign(p_value=-np.log10(table["p_value"])), "cannot be a p-value"),
        (lambda table: table.assign(beta=["oops", *table["beta"][1:]]), "column 'beta': 'oops'"),
        (lambda table: table.drop(columns="beta"), "recognised as the effect size"),
        (lambda table: table.drop(columns=["p_value", "standard_error"]), "recognised as the precision"),
        (lambda table: table.assign(n="100.000"), "column 'n': the point in '100.000'"),
        (lambda table: table[:0], "no variants"),
        (lambda table: table.assign(beta=np.nan), "no usable effect or p-value: 200"),
        (lambda table: table.assign(effect_allele_frequency=1 - table[OPTIONAL_COLUMNS[1]]), "wrong sign"),
    ],
)
def test_invalid_statistics_raise_with_the_cause(tmp_path, genotypes, table, transform, message):
    with pytest.raises(InputError, match=message):
        load_sumstats(tmp_path, transform(table), genotypes)


def test_gwas_ssf_metadata_sets_coordinates_build_and_sample_size(tmp_path, genotypes, table):
    table["base_pair_location"] -= 1
    path = write_input(tmp_path, table.drop(columns=["rsid", "n"]))
    path.with_name(path.name + "-meta.yaml").write_text(
        "genome_assembly: GRCh38\ncoordinate_system: 0-based\n"
        "samples: [{sample_size: 1000, case_count: 100, control_count: 900}]\n"
    )
    statistics = load_sumstats(tmp_path, path, genotypes).statistics
    assert len(statistics) == len(table)
    np.testing.assert_allclose(statistics[["n", "n_effective"]], [[1000, 360]] * len(table))
    with pytest.raises(InputError, match="builds differ"):
        load_sumstats(tmp_path, path, genotypes, genome_build="GRCh37")


@pytest.mark.parametrize(
    "serialize",
    [
        lambda table: table.to_csv(index=False, sep=";", decimal=",").encode(),
        lambda table: table.to_csv(index=False, lineterminator="\r\n\r\n").encode("utf-8-sig"),
        lambda table: ("Table S1\n" + table.rename(columns=str.upper).to_csv(index=False, sep=" ")).encode(),
        lambda table: gzip.compress(table.to_csv(index=False).encode()),
    ],
)
def test_statistics_are_invariant_to_dialect_and_compression(genotypes, table, tmp_path, serialize):
    (tmp_path / "other").write_bytes(serialize(table))
    clean, other = (
        load_sumstats(tmp_path, content, genotypes).statistics for content in (table, tmp_path / "other")
    )
    pd.testing.assert_frame_equal(other, clean, check_exact=True)


# Per file: the ID, chromosome, position, effect allele, other allele, effect and p columns; the match count.
REAL_FILES = {
    "bolt_example.dosageSnps.stats": ("SNP CHR BP ALLELE1 ALLELE0 BETA P_BOLT_LMM", 200),
    "example.test_bin_out_firth_Y1.regenie": ("ID CHROM GENPOS ALLELE1 ALLELE0 BETA LOG10P", 1000),
    "finngen_R9_AB1_ACTINOMYCOSIS.gz": ("rsids #chrom pos alt ref beta pval", 10),
    "gwasvcf_data.vcf.gz": ("ID #CHROM POS ALT REF ES LOG10P", 50),
    "hibayes_demo.ma": ("SNP - - A1 A2 BETA P", 950),
    "ldsc_daner_like.txt": ("SNP - - A1 A2 OR P", 9),
    "metal_CAD_first2000.gz": ("rsID Chr BP Allele1 Allele2 Effect Pvalue", 2000),
    "new_format_GCST90293086.h.tsv.gz": (
        "rsid chromosome base_pair_location effect_allele other_allele beta p_value",
        900,
    ),
    "old_format_GCST006090.h.tsv.gz": (
        "hm_rsid hm_chrom hm_pos hm_effect_allele hm_other_allele hm_beta p_value",
        998,
    ),
    "plink19.assoc.logistic": ("SNP CHR BP A1 - OR P", 355),
    "plink2.CD8.glm.linear": ("ID #CHROM POS A1 OMITTED BETA P", 358),
    "plink2.CD8bin.glm.logistic.hybrid": ("ID #CHROM POS A1 OMITTED OR P", 358),
    "prscs_pval.txt": ("SNP - - A1 A2 BETA P", 1000),
    "saige_v1_binary.txt": ("MarkerID CHR POS Allele2 Allele1 BETA p.value", 32),
}


def read_with_pandas(path):
    text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()
    lines = [line for line in text.splitlines() if not line.startswith("##")]
    table = pd.read_table(io.StringIO("\n".join(lines)), sep="\t" if "\t" in lines[0] else r"\s+")
    if "FORMAT" in table:
        fields = table["IEU-a-2"].str.split(":")
        table = table.assign(ES=fields.str[0].astype(float), LOG10P=fields.str[2].astype(float))
    if "REF" in table and "A1" in table:
        table["OMITTED"] = table["ALT"].where(table["A1"] == table["REF"], table["REF"])
    return (table[table["TEST"] == "ADD"] if "TEST" in table else table).assign(**{"-": 0})


@pytest.mark.parametrize("name", REAL_FILES)
def test_real_files_are_read_with_the_correct_allele_and_scale(tmp_path, public_data, name):
    path, (columns, min_match_count) = public_data / "sumstats" / name, REAL_FILES[name]
    ids, chromosome, position, effect_allele, other_allele, effect, p = columns.split()
    table = read_with_pandas(path).dropna(subset=[effect_allele, effect, p])
    other = table[other_allele].replace(0, "N") if other_allele == "-" else table[other_allele]
    # The genotypes count the other allele, so every effect must be negated.
    genotypes = create_uncalled_genotypes(
        table[ids].fillna("."), table[chromosome], table[position].astype(int), other, table[effect_allele]
    )
    statistics = load_sumstats(tmp_path, path, genotypes).statistics
    table = table.iloc[statistics["variant_index"]]
    beta = -(np.log(table[effect]) if effect == "OR" else table[effect])
    p_values = 10 ** -table[p] if p == "LOG10P" else table[p]
    assert len(statistics) >= min_match_count
    np.testing.assert_allclose(statistics["beta"], beta)
    np.testing.assert_allclose(10 ** -statistics["neg_log10_p"], p_values, rtol=1e-4)
    np.testing.assert_allclose(statistics["z"], -np.sign(beta) * ndtri(p_values / 2), atol=1e-4)
