"""Write a GWAS in the GWAS Catalog's summary statistics format, GWAS-SSF (Hayhurst et al. 2022)."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import yaml

from prsflow import __version__
from prsflow.core.arrays import Floats
from prsflow.core.files import write_text
from prsflow.core.limits import MIN_CELL_COUNT
from prsflow.domain.genome import Genome
from prsflow.domain.traits import TraitData
from prsflow.io.tables.writing import write_table

DIGITS = 8
MAX_FLOAT_NEG_LOG10_P = 300  # A smaller p-value is near the underflow of a float.
# The format's codes. It counts the pseudo-autosomal region XY as part of X.
_NON_AUTOSOME_CODES = {"X": 23, "XY": 23, "Y": 24, "MT": 25}
_ALLELE = "[ACGTacgt]+"
_NOT_REPORTED = "NR"


def write_gwas(
    path: str | Path,
    statistics: pd.DataFrame,
    variants: pd.DataFrame,
    *,
    genome: Genome,
    trait: TraitData,
    genome_build: str | None,
    min_cell_count: int = MIN_CELL_COUNT,
    note: str = "",
    threads: int = 1,
) -> None:
    """Write `path` and `path`-meta.yaml. Neither holds a date or a directory, so a rerun is byte-identical.

    The mandatory columns allow no missing values and no symbolic alleles, so such variants are omitted. The
    format is for humans: another genome keeps its chromosome names, its unmapped markers and its alleles.
    """
    path, table = Path(path), _build_table(statistics, variants, genome)
    notes = [note, _describe_model(trait, is_mixed=bool((statistics["model"] == "mixed").any()))]
    notes.append("A missing call counts as the variant's mean.")
    if table["chromosome"].isin([_NON_AUTOSOME_CODES["X"] if genome.is_human else "X"]).any():
        notes.append("On X, males count as 0 or 2.")
    if count := len(statistics) - len(table):
        notes.append(f"Variants left out as monomorphic, collinear with covariates or unplaced: {count}.")
    valid_mask = table["effect_allele"].str.fullmatch(_ALLELE) & table["other_allele"].str.fullmatch(_ALLELE)
    # If most alleles are codes such as 1 and 2, omitting them would leave no results.
    if genome.is_human and 0 < (count := (~valid_mask).sum()) <= len(table) / 2:
        table = table[valid_mask]
        notes.append(f"Variants left out for an allele that is not a sequence of A, C, G and T: {count}.")
    write_table(table, path, digits=DIGITS, missing="#NA", threads=threads)
    sample = _describe_sample(trait, min_cell_count)
    metadata = _build_metadata(path, table, trait, sample, genome_build, " ".join(filter(None, notes)))
    write_text(f"{path}-meta.yaml", yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True))


def _describe_model(trait: TraitData, is_mixed: bool) -> str:
    regression = trait.outcome.family.select(
        quantitative="Linear regression; beta is the difference per effect allele; p is from the t test.",
        binary="Logistic regression; beta is the log odds ratio per effect allele; "
        "p is from the score test with a saddlepoint approximation.",
        survival="Cox regression; beta is the log hazard ratio per effect allele; "
        "p is from the score test with a saddlepoint approximation. Cases are people with an event.",
    )
    if is_mixed:
        return f"{regression} Model: mixed, with a leave-one-chromosome-out polygenic random effect."
    return f"{regression} Model: fixed effects only."


def _build_table(statistics: pd.DataFrame, variants: pd.DataFrame, genome: Genome) -> pd.DataFrame:
    tested = variants.take(statistics["variant_index"]).reset_index(drop=True)
    neg_log10_p = statistics["neg_log10_p"].to_numpy()
    chromosomes, positions = tested["chromosome"], tested["position"]
    if genome.is_human:
        codes = [_NON_AUTOSOME_CODES.get(name, code) for code, name in enumerate(genome.chromosome_names)]
        chromosomes = np.array(codes)[genome.encode_chromosomes(chromosomes)]
    else:
        chromosomes, positions = (
            chromosomes.where(chromosomes != "0"),
            positions.astype("Int64").where(positions > 0),
        )
    table = pd.DataFrame(
        {
            "chromosome": chromosomes,
            "base_pair_location": positions,
            "effect_allele": tested["effect_allele"],
            "other_allele": tested["other_allele"],
            "beta": statistics["beta"].to_numpy(),
            "standard_error": statistics["standard_error"].to_numpy(),
            "effect_allele_frequency": statistics["frequency"].to_numpy(),
            "p_value": _to_p_values(np.nan_to_num(neg_log10_p)),
            "rsid": tested["id"].where(tested["id"].str.fullmatch("rs[0-9]+")),
            "n": statistics["n"].to_numpy(np.int64),
            "neg_log_10_p_value": neg_log10_p,
            "id": tested["id"],
        },
        copy=False,
    )
    complete_mask = table["beta"].notna() & genome.is_eligible(tested)
    return table if complete_mask.all() else table[complete_mask]


def _to_p_values(neg_log10_p: Floats) -> Floats | pd.Series:
    """Return floats, or text such as 6.7e-536 if any p-value would underflow."""
    if not (neg_log10_p > MAX_FLOAT_NEG_LOG10_P).any():
        return 10.0**-neg_log10_p
    exponents = np.ceil(neg_log10_p)
    mantissas = np.round(10 ** (exponents - neg_log10_p), DIGITS - 1)
    texts = [pa.array(values).cast(pa.string()) for values in (mantissas, -exponents.astype(np.int64))]
    return pc.binary_join_element_wise(*texts, "e").to_pandas()


def _describe_sample(trait: TraitData, min_cell_count: int) -> dict[str, Any]:
    """Omit both counts if either is small, because the sample size minus one would reveal the other."""
    case_count = trait.outcome.case_count
    sample = {
        "sample_ancestry_category": [_NOT_REPORTED],
        "sample_size": len(trait),
        "case_control_study": case_count is not None,
    }
    if case_count is not None:
        counts = {"case_count": case_count, "control_count": len(trait) - case_count}
        if not any(0 < count < min_cell_count for count in counts.values()):
            sample |= counts
    return sample


def _is_sorted(table: pd.DataFrame) -> bool:
    """Chromosome names have no order, but each must be one run of rows."""
    ranks = table["chromosome"]
    if not pd.api.types.is_integer_dtype(ranks):
        ranks = pd.factorize(ranks, use_na_sentinel=False)[0]
    return bool((ranks * 2**40 + table["base_pair_location"].fillna(0)).is_monotonic_increasing)


def _build_metadata(
    path: Path,
    table: pd.DataFrame,
    trait: TraitData,
    sample: dict[str, Any],
    genome_build: str | None,
    notes: str,
) -> dict[str, Any]:
    with path.open("rb") as file:
        checksum = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    return {
        "author_notes": notes,
        "trait_description": [trait.name],
        "genome_assembly": genome_build or _NOT_REPORTED,
        "coordinate_system": "1-based",
        "genotyping_technology": [_NOT_REPORTED],
        "samples": [sample],
        "data_file_name": path.name,
        "file_type": "GWAS-SSF v1.0",
        "data_file_md5sum": checksum,
        "analysis_software": f"prsflow {__version__}",
        "adjusted_covariates": list(map(str, trait.covariate_names)),
        "is_harmonised": False,
        "is_sorted": _is_sorted(table),
    }
