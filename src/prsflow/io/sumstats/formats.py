"""The summary statistics formats that are detected from their headers.

Column names are as `to_alias` spells them. To add a format, add an entry to FORMATS.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from prsflow.io.external import EFFECT_ALLELE_ALIASES, LOCATION_ALIASES, OTHER_ALLELE_ALIASES, to_alias

# Aliases with one meaning in every format. That never holds for the alleles and their frequency.
COMMON_ALIASES = {
    **LOCATION_ALIASES,
    "beta": "beta b effect log_or logor log_odds effect_size",
    "odds_ratio": "odds_ratio or",
    "hazard_ratio": "hazard_ratio hr",
    "standard_error": "standard_error se stderr sebeta log_or_se",
    "z": "z zscore z_score z_stat",
    "p": "p_value p pval pvalue p_val",
    "neg_log10_p": "neg_log_10_p_value neg_log10_p log10p log10_p mlogp",
    "n": "n obs_ct nmiss n_total totalsamplesize sample_size n_samples n_complete_samples",
    "n_effective": "n_effective n_eff neff",
    "half_n_effective": "neff_half neffdiv2",
    "n_cases": "n_cases n_case ncases ncase nca ncas n_cas n_event n_events",
    "n_controls": "n_controls n_control n_ctrl ncontrols ncontrol nco ncon n_con n_censor n_censored",
}
ROLES = (*COMMON_ALIASES, "effect_allele", "other_allele", "frequency", "log10_p", "test", "study")


@dataclass(frozen=True)
class SumstatsFormat:
    """`signature` is space-separated regular expressions, each of which must match some column.

    `extra_aliases` adds or overrides the aliases of roles. The roles `ref` and `alt` are the two alleles,
    either of which may be the effect allele. `scale` is the unit of beta, if the format fixes it.
    `is_ambiguous` means that tools disagree on the effect allele, so that the data must confirm it.
    """

    name: str
    signature: str
    effect_allele: str
    other_allele: str
    frequency: str = ""
    extra_aliases: Mapping[str, str] = field(default_factory=dict)
    scale: str = ""
    is_ambiguous: bool = False

    def match_header(self, header: Sequence[str]) -> bool:
        names = [to_alias(name) for name in header]
        return all(any(re.fullmatch(pattern, name) for name in names) for pattern in self.signature.split())

    @property
    def aliases(self) -> dict[str, str]:
        alleles = {"effect_allele": self.effect_allele, "other_allele": self.other_allele}
        return {**COMMON_ALIASES, **alleles, "frequency": self.frequency, **self.extra_aliases}


FREQUENCY_ALIASES = (
    "effect_allele_frequency effect_allele_freq eaf eaf_hrc eaf_ukb freq_tested_allele "
    "freq_tested_allele_in_hrs frq freq"
)
"""Names that refer to the effect allele, whichever column holds it."""
_A1_FREQUENCY_ALIASES = "a1freq a1_freq freq_a1 frq_a1 eaf_a1 freq1"
_HARMONIZED_ALIASES = {
    "id": "hm_rsid",
    "chromosome": "hm_chrom",
    "position": "hm_pos",
    "beta": "hm_beta",
    "odds_ratio": "hm_odds_ratio",
    "hazard_ratio": "",  # Like z, it would refer to the authors' allele and not to the harmonised one.
    "z": "",
}
_PLINK_2_ALIASES = {"ref": "ref", "alt": "alt alt1", "test": "test"}

PGC_VCF = SumstatsFormat("PGC3", "a1 a2 fcas|fcon|neffdiv2", "a1", "a2", "fcon", scale="log_ratio")
# The effect is per ALT allele of the ID, whereas minor_AF is of minor_allele.
NEALE_LAB = SumstatsFormat(
    "Neale lab",
    "variant minor_allele|ytx tstat|n_complete_samples",
    "variant",
    "",
    extra_aliases={"id": "variant", "minor_allele": "minor_allele", "minor_frequency": "minor_af"},
)
PAN_UKB = SumstatsFormat("Pan-UKB", r"chr pos ref alt beta_\w+ se_\w+ (neglog10_)?pval_\w+", "alt", "ref")
MUNGE_SUMSTATS = SumstatsFormat("MungeSumstats", "", "a2", "a1", "frq", is_ambiguous=True)
A1_TABLE = SumstatsFormat(
    "PRS-CS or LDSC",
    "snp a1 a2 beta|b|or|z",
    "a1",
    "a2",
    f"{_A1_FREQUENCY_ALIASES} {FREQUENCY_ALIASES}",
)

FORMATS = (
    SumstatsFormat(
        "GWAS Catalog harmonised",
        "hm_effect_allele hm_beta|hm_odds_ratio",
        "hm_effect_allele",
        "hm_other_allele",
        "hm_effect_allele_frequency",
        _HARMONIZED_ALIASES,
    ),
    SumstatsFormat(
        "GWAS-SSF", "effect_allele base_pair_location", "effect_allele", "other_allele", FREQUENCY_ALIASES
    ),
    SumstatsFormat(
        "a table with named alleles",
        EFFECT_ALLELE_ALIASES.replace(" ", "|"),
        EFFECT_ALLELE_ALIASES,
        OTHER_ALLELE_ALIASES,
        FREQUENCY_ALIASES,
    ),
    SumstatsFormat(
        "GWAS-VCF",
        "chrom pos id ref alt qual filter info format",
        "alt",
        "ref",
        extra_aliases={"format": "format"},
    ),
    NEALE_LAB,
    PAN_UKB,
    SumstatsFormat(
        "GBMI",
        "ref alt inv_var_meta_beta",
        "alt",
        "ref",
        "all_meta_af",
        {"beta": "inv_var_meta_beta", "standard_error": "inv_var_meta_sebeta", "p": "inv_var_meta_p"},
    ),
    SumstatsFormat("GLGC", "ref alt pooled_alt_af effect_size", "alt", "ref", "pooled_alt_af"),
    SumstatsFormat("FinnGen", "ref alt sebeta af_alt|nearest_genes", "alt", "ref", "af_alt"),
    SumstatsFormat("PLINK 2", "id a1 ref|obs_ct|errcode", "a1", "omitted ax a2", "a1_freq", _PLINK_2_ALIASES),
    SumstatsFormat(
        "REGENIE",
        "allele0 allele1 log10p",
        "allele1",
        "allele0",
        "a1freq",
        {"position": "genpos", "test": "test"},
    ),
    SumstatsFormat(
        "BOLT-LMM",
        "allele0 allele1 p_bolt_lmm|p_bolt_lmm_inf|p_linreg",
        "allele1",
        "allele0",
        "a1freq",
        {"p": "p_bolt_lmm p_bolt_lmm_inf p_linreg"},
    ),
    SumstatsFormat(
        "GEMMA",
        "rs ps allele1 allele0 beta",
        "allele1",
        "allele0",
        "af",
        {"id": "rs", "position": "ps", "p": "p_wald p_lrt p_score"},
    ),
    SumstatsFormat("SAIGE", "allele1 allele2 af_allele2|ac_allele2", "allele2", "allele1", "af_allele2"),
    SumstatsFormat(
        "METAL",
        "markername allele1 allele2 stderr|zscore direction|effect|weight",
        "allele1",
        "allele2",
        "freq1",
        {"log10_p": "log_p", "n": "n totalsamplesize n_total weight"},
    ),
    # Z and N are of the input GWAS. The standard errors imply the sample size of the joint analysis.
    SumstatsFormat(
        "MTAG",
        "a1 a2 mtag_beta",
        "a1",
        "a2",
        "frq meta_freq",
        {"beta": "mtag_beta", "standard_error": "mtag_se", "z": "mtag_z", "p": "mtag_pval", "n": ""},
        scale="standardized",
    ),
    # N is the number of studies.
    SumstatsFormat("PLINK meta-analysis", "snp p p_r or_r|beta_r", "a1", "a2", extra_aliases={"n": ""}),
    PGC_VCF,
    SumstatsFormat("fastGWA", "a1 a2 af1", "a1", "a2", "af1"),
    SumstatsFormat("PGC daner", r"a1 a2 frq_a_\d+ frq_u_\d+", "a1", "a2"),
    SumstatsFormat("COJO .ma", "snp a1 a2 freq|maf b|beta se p n|nmiss", "a1", "a2", "freq"),
    SumstatsFormat("PLINK 1.9", "snp a1 nmiss|f_a stat|chisq", "a1", "a2", "f_u", {"test": "test"}),
    A1_TABLE,
    replace(A1_TABLE, name="SSGAC", signature=r"markername|rsid a1 a2 eaf\w*|freq1 beta"),
)
CUSTOM_FORMAT = SumstatsFormat("a table mapped by `columns`", "", "", "", FREQUENCY_ALIASES)


def detect_format(header: Sequence[str]) -> SumstatsFormat | None:
    """Return the first format that matches `header`.

    A column such as FREQ_A2 suggests that A2 is the effect allele, so it rules out the formats that use A1.
    """
    aliases = [alias for name in header if (alias := to_alias(name))]
    sumstats_format = next((candidate for candidate in FORMATS if candidate.match_header(header)), None)
    if sumstats_format is None or sumstats_format.other_allele != "a2":
        return sumstats_format
    if any(re.search(r"(^|_)a2[a-z_]|[a-z]_?a2$", alias) for alias in aliases):
        return None
    if sumstats_format is A1_TABLE:
        # MungeSumstats writes these columns first, and renames the others to P, FRQ, BETA and so on.
        has_other_names = {"b", *A1_TABLE.frequency.split()}.intersection(aliases) - {"frq"}
        if aliases[:5] == ["snp", "chr", "bp", "a1", "a2"] and "p" in aliases and not has_other_names:
            return MUNGE_SUMSTATS
        if "frq" in aliases:
            return replace(A1_TABLE, is_ambiguous=True)
    return sumstats_format


def get_pan_ukb_aliases(header: Sequence[str], beta_column: str | None) -> dict[str, str]:
    """Return the aliases of the population of `beta_column`, else the meta-analysis or the only one."""
    populations = [alias[5:] for alias in map(to_alias, header) if alias.startswith("beta_")]
    preferred = [to_alias(beta_column or "").removeprefix("beta_"), "meta_hq", "meta"]
    population = next((name for name in preferred if name in populations), None)
    if population is None and len(populations) > 1:
        return {}
    population = population or populations[0]
    # `pval_` is ignored: it is ln p in some releases, and p in others.
    return {
        "beta": f"beta_{population}",
        "standard_error": f"se_{population}",
        "neg_log10_p": f"neglog10_pval_{population}",
        "frequency": f"af_{population} af_controls_{population}",
    }
