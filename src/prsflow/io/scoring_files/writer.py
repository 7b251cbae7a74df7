"""Write weights as a PGS Catalog scoring file."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from prsflow.domain.genotypes.ploidy import is_haploid, is_y
from prsflow.domain.genotypes.sites import find_sites
from prsflow.domain.weights import Weights, is_additive
from prsflow.io.scoring_files.header import DOSAGE_ROLES, OFFSET_KEY
from prsflow.io.tables.writing import write_table

SIGNIFICANT_DIGITS = 12


def write_scoring_file(
    path: str | Path,
    weights: Weights,
    variants: pd.DataFrame,
    *,
    name: str,
    trait: str,
    genome_build: str | None,
    comment: str = "",
    threads: int = 1,
) -> None:
    """Write format version 2.0, such that reading the file back reproduces the raw scores."""
    table, offset = _build_table(_merge_duplicate_variants(weights, variants), variants)
    metadata = {
        "pgs_id": "_".join(f"{trait} {name}".split()),
        "pgs_name": name,
        "trait_reported": trait or "NR",
        "weight_type": "beta",
        "genome_build": genome_build or "NR",
        "variants_number": len(table),
        **({OFFSET_KEY: f"{offset:.{SIGNIFICANT_DIGITS}g}"} if offset else {}),
    }
    lines = [
        "###PGS CATALOG SCORING FILE - see https://www.pgscatalog.org/downloads/#dl_ftp_scoring",
        "#format_version=2.0",
        "##POLYGENIC SCORE (PGS) INFORMATION",
        *(f"#{key}={str(value).replace('=', '_')}" for key, value in metadata.items()),
        *([f"##{comment}"] if comment else []),
    ]
    preamble = "\n".join(" ".join(line.split()) for line in lines)
    write_table(table, path, preamble=preamble, digits=SIGNIFICANT_DIGITS, missing="", threads=threads)


def _build_table(weights: Weights, variants: pd.DataFrame) -> tuple[pd.DataFrame, float]:
    """Return the rows, and the constant that they lack.

    The effect allele is the counted allele, unless the weight is on the other allele of a biallelic site.
    At a multiallelic site it is ALT. A constant on Y stays in its row, since it does not apply to females.
    PLINK reads columns by number and collapses empty cells, so only the last column may have any.
    """
    selected = variants.iloc[weights.variant_indices]
    by_dosage = weights.by_dosage
    sites, haploid_mask = find_sites(variants), is_haploid(selected["chromosome"])
    is_multiallelic = np.isin(weights.variant_indices, sites.first_indices.index)
    is_swapped = (by_dosage[:, 2] == 0) & (by_dosage[:, 0] != 0) & ~is_multiallelic
    is_swapped |= sites.counts_reference[weights.variant_indices]
    by_dosage = np.where(is_swapped[:, None], by_dosage[:, ::-1], by_dosage)
    constants = by_dosage[:, 0] * ~is_y(selected["chromosome"])
    offset, by_dosage = weights.offset + float(constants.sum()), by_dosage - constants[:, None]
    # One copy of a haploid variant is stored as the dosage 2.
    by_dosage[haploid_mask] = 2 * by_dosage[haploid_mask] - by_dosage[haploid_mask, :1]
    if is_additive(by_dosage).all() and not by_dosage[:, 0].any():
        weight_columns = {"effect_weight": by_dosage[:, 1]}
    else:
        # Text in the column of effect_weight makes PLINK fail instead of giving a wrong score.
        descriptions = np.where(is_additive(by_dosage), "additive", "non-additive")
        weight_columns = {
            "variant_description": descriptions,
            **dict(zip(DOSAGE_ROLES, by_dosage.T, strict=True)),
        }
    is_mapped = selected["position"] > 0
    table = pd.DataFrame(
        {
            "rsID": selected["id"].replace("", "."),
            # The format has no position 0, so an unmapped marker is at position 1 of PLINK's chromosome 0.
            "chr_name": selected["chromosome"].where(is_mapped, "0"),
            "chr_position": selected["position"].where(is_mapped, 1),
            "effect_allele": selected["effect_allele"].mask(is_swapped, selected["other_allele"]),
            "other_allele": selected["other_allele"].mask(is_swapped, selected["effect_allele"]),
            **weight_columns,
            "allelefrequency_effect": np.where(is_swapped, 1 - weights.frequency, weights.frequency),
        }
    )
    if len(table) and np.isnan(weights.frequency).all():
        del table["allelefrequency_effect"]
    return table, offset


def _merge_duplicate_variants(weights: Weights, variants: pd.DataFrame) -> Weights:
    """Move the weights of identical variants to the first, since a scoring file cannot distinguish them."""
    key_columns = ["chromosome", "position", "id", "effect_allele", "other_allele"]
    variant_indices = weights.variant_indices.copy()
    has_duplicate_position = variants["position"].iloc[variant_indices].duplicated(keep=False).to_numpy()
    candidate_indices = variant_indices[has_duplicate_position]
    candidates = variants.iloc[candidate_indices].assign(variant_index=candidate_indices)
    groups = candidates.groupby(key_columns, dropna=False, observed=True)
    variant_indices[has_duplicate_position] = groups["variant_index"].transform("min")
    merged = Weights.from_terms(variant_indices, weights.by_dosage, weights.frequency)
    return replace(merged, offset=weights.offset)
