"""Layouts whose effect allele, effect column or sample size is not the obvious one."""

import numpy as np
import pandas as pd
import pytest

from prsflow.core.errors import InputError
from tests.harmonization.support import (
    create_cohort,
    create_gwas_table,
    create_uncalled_genotypes,
    load_sumstats,
)

SAMPLE_SIZE = 100_000
NUMERALS = {"A": "1", "C": "2", "G": "3", "T": "4"}


@pytest.fixture(scope="module")
def genotypes():
    return create_cohort()


@pytest.fixture(scope="module")
def truth(genotypes):
    """Statistics per ALT, which the genotypes count, and the columns from which layouts are assembled."""
    table = create_gwas_table(genotypes, SAMPLE_SIZE)
    table.columns = ["chr", "pos", "alt", "ref", "beta", "se", "af", "p", "id", "n"]
    return table.assign(
        locus=table["chr"] + ":" + table["pos"].astype(str) + ":" + table["ref"] + ":" + table["alt"],
        minor=table["alt"].where(table["af"] < 0.5, table["ref"]),
        maf=np.minimum(table["af"], 1 - table["af"]),
        z=table["beta"] / table["se"],
        log_p=-np.log10(table["p"]),
        noise=np.random.default_rng(2).normal(size=len(table)),
        half=SAMPLE_SIZE / 2,
        studies=3,
        alt_numeral=table["alt"].map(NUMERALS),
        ref_numeral=table["ref"].map(NUMERALS),
    )


def build_layout(truth, layout):
    """`layout` is space-separated `header=column` pairs."""
    return pd.DataFrame(
        {name: truth[column] for name, column in (pair.split("=") for pair in layout.split())}
    )


MUNGED = "SNP=id CHR=chr BP=pos A1=ref A2=alt BETA=beta SE=se P=p N=n"
PLINK_ORDER = "SNP=id CHR=chr BP=pos A1=alt A2=ref BETA=beta SE=se P=p N=n"
NEALE = "variant=locus minor_allele=minor minor_AF=maf n_complete_samples=n beta=beta se=se tstat=z pval=p"
PGC3 = "CHROM=chr ID=id POS=pos A1=alt A2=ref FCAS=af FCON=af BETA=beta SE=se PVAL=p NCAS=half NCON=half"
PAN_UKB = "chr=chr pos=pos ref=ref alt=alt af_EUR=af beta_EUR=beta se_EUR=se neglog10_pval_EUR=log_p"
LAYOUTS = {
    "MungeSumstats": (f"{MUNGED} FRQ=af", SAMPLE_SIZE),
    "MungeSumstats, reordered": ("P=p A1=ref A2=alt FRQ=af SNP=id BETA=beta SE=se", np.nan),
    "A1 by frequency": (f"{PLINK_ORDER} FRQ=af", SAMPLE_SIZE),
    "A1 is not the reference": (PLINK_ORDER, SAMPLE_SIZE),
    "MTAG": (
        "SNP=id CHR=chr BP=pos A1=alt A2=ref Z=noise N=half FRQ=af "
        "mtag_beta=beta mtag_se=se mtag_z=z mtag_pval=p",
        SAMPLE_SIZE,
    ),
    "Neale lab": (NEALE, SAMPLE_SIZE),
    "PGC3": (f"{PGC3} NEFFDIV2=half", SAMPLE_SIZE),
    "PGC3, with half the size in NEFF": (f"{PGC3} NEFF=half", SAMPLE_SIZE),
    "PGC3, with the full size in NEFF": (f"{PGC3} NEFF=n", SAMPLE_SIZE),
    "Pan-UKB": (PAN_UKB, np.nan),
    "Pan-UKB meta-analysis": (
        f"{PAN_UKB.replace('EUR', 'meta')} beta_AFR=noise se_AFR=se pval_AFR=p",
        np.nan,
    ),
    "SSGAC": ("MarkerName=id CHR=chr POS=pos A1=alt A2=ref EAF=af Beta=beta SE=se Pval=p", np.nan),
    "numeric alleles": (
        "SNP=id EFFECT_ALLELE=alt_numeral NON_EFFECT_ALLELE=ref_numeral BETA=beta SE=se",
        np.nan,
    ),
    "PLINK meta-analysis": (
        "CHR=chr BP=pos SNP=id A1=alt A2=ref N=studies P=p P(R)=p BETA=beta BETA(R)=noise Q=p I=p",
        np.nan,
    ),
    "SAIGE survival": (
        "MarkerID=id Allele1=ref Allele2=alt AF_Allele2=af BETA=beta SE=se p.value=p "
        "N_event=half N_censor=half",
        SAMPLE_SIZE,
    ),
    "GEMMA": ("chr=chr rs=id ps=pos allele1=alt allele0=ref af=af beta=beta se=se p_wald=p", np.nan),
    "GCTA mlma": ("Chr=chr SNP=id bp=pos A1=alt A2=ref Freq=af b=beta se=se p=p", np.nan),
    "GLGC": ("rsID=id REF=ref ALT=alt N=n POOLED_ALT_AF=af EFFECT_SIZE=beta SE=se pvalue=p", SAMPLE_SIZE),
    "GBMI": (
        "#CHR=chr POS=pos REF=ref ALT=alt all_meta_AF=af inv_var_meta_beta=beta inv_var_meta_sebeta=se "
        "inv_var_meta_p=p N_case=half N_ctrl=half",
        SAMPLE_SIZE,
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_give_the_true_effects_and_sample_size(tmp_path, genotypes, truth, name):
    layout, sample_size = LAYOUTS[name]
    statistics = load_sumstats(tmp_path, build_layout(truth, layout), genotypes).statistics
    np.testing.assert_allclose(statistics[["beta", "z"]], truth[["beta", "z"]], rtol=1e-6)
    np.testing.assert_allclose(statistics["n_effective"], sample_size, rtol=1e-5)
    if "=af" in layout or "=maf" in layout:
        np.testing.assert_allclose(statistics["frequency"], truth["af"])


@pytest.mark.parametrize("layout", [MUNGED, f"{MUNGED} FRQ=maf"])
def test_an_undecided_effect_allele_requires_a_column_override(tmp_path, genotypes, truth, layout):
    table = build_layout(truth, layout)
    with pytest.raises(InputError, match=r"effect_allele: A1.*effect_allele: A2"):
        load_sumstats(tmp_path, table, genotypes)
    for column, sign in (("A2", 1), ("A1", -1)):
        statistics = load_sumstats(tmp_path, table, genotypes, columns={"effect_allele": column}).statistics
        np.testing.assert_allclose(statistics["beta"], sign * truth["beta"])


@pytest.mark.parametrize(
    ("layout", "columns", "message"),
    [
        (f"{MUNGED} FRQ=af", {"effect_allele": "A1"}, "wrong sign"),
        (
            "SNP=id X=ref Y=alt EAF=af BETA=beta P=p",
            {"effect_allele": "X", "other_allele": "Y"},
            "wrong sign",
        ),
        (MUNGED, {"other_allele": "none"}, "never guessed"),
        (NEALE, {"effect_allele": "minor_allele"}, "not the effect allele"),
        (f"{PAN_UKB} beta_AFR=noise se_AFR=se", {}, "beta: NAME"),
    ],
)
def test_contradicted_or_ambiguous_columns_are_errors(tmp_path, genotypes, truth, layout, columns, message):
    with pytest.raises(InputError, match=message):
        load_sumstats(tmp_path, build_layout(truth, layout), genotypes, columns=columns)


@pytest.mark.parametrize(
    ("layout", "columns"),
    [
        ("variant_id=locus slope=beta p=p", {"effect_allele": "variant_id", "beta": "slope"}),
        (f"{PAN_UKB} beta_meta=noise se_meta=af neglog10_pval_meta=af", {"beta": "beta_EUR"}),
    ],
)
def test_one_override_selects_the_related_columns(tmp_path, genotypes, truth, layout, columns):
    statistics = load_sumstats(tmp_path, build_layout(truth, layout), genotypes, columns=columns).statistics
    np.testing.assert_allclose(statistics[["beta", "z"]], truth[["beta", "z"]], rtol=1e-6)


def test_numeric_alleles_are_not_translated_if_the_genotypes_have_them(tmp_path):
    genotypes = create_uncalled_genotypes(["rs1"], ["1"], [1000], ["3"], ["1"])
    statistics = load_sumstats(tmp_path, "SNP EA NEA BETA SE\nrs1 1 3 0.2 0.1\n", genotypes).statistics
    assert statistics["beta"].tolist() == [-0.2]


@pytest.mark.parametrize(("header", "expected"), [("chromosome base_pair_location", 1), ("CHR BP", 0)])
def test_chromosome_25_is_mitochondrial_in_gwas_ssf_only(tmp_path, header, expected):
    genotypes = create_uncalled_genotypes([".", "."], ["XY", "MT"], [1000, 1000], ["A", "A"], ["G", "G"])
    text = f"{header} effect_allele other_allele beta standard_error\n25 1000 A G 0.2 0.1\n"
    assert load_sumstats(tmp_path, text, genotypes).statistics["variant_index"].tolist() == [expected]
