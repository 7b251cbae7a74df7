"""The report's summary of a GWAS: Manhattan and QQ points, and the genomic inflation factor."""

import numpy as np
import pandas as pd

from prsflow.core.arrays import Floats, Integers
from prsflow.core.diagnostics import Diagnostic, create_info, create_warning
from prsflow.domain.genome import Genome
from prsflow.domain.results import ResultTables, concat_tables

SIGNIFICANCE_THRESHOLD = -np.log10(5e-8)
NULL_MEDIAN = 0.454936423119572  # Of chi-squared with one degree of freedom.
MAX_SEGMENTS = 60_000  # Independent segments of common variation in a genome of European ancestry.
VARIANTS_PER_SEGMENT = 10
MANHATTAN_COLUMNS = 500
QQ_POINTS = 600


def summarize_gwas(
    statistics: pd.DataFrame, variants: pd.DataFrame, *, genome: Genome, case_count: int | None = None
) -> ResultTables:
    """Return the tables manhattan, qq and inflation. Their size is nearly independent of the variants'."""
    tested = statistics[statistics["neg_log10_p"].notna()]
    if tested.empty:
        template = "The GWAS could test no variant: no variance remains after adjusting for the covariates."
        return ResultTables(create_warning("gwas_no_testable_variants", template))
    neg_log10_p = tested["neg_log10_p"].to_numpy()
    order = np.argsort(-neg_log10_p, kind="stable")
    summary = {
        "inflation": np.median(tested["z"] ** 2) / NULL_MEDIAN,
        "variants": len(tested),
        "n": int(tested["n"].max()),
        "n_cases": np.nan if case_count is None else case_count,
        "hits": int((neg_log10_p > SIGNIFICANCE_THRESHOLD).sum()),
        "model": tested["model"].iloc[0],
    }
    variant_indices = tested["variant_index"].to_numpy()[order]
    tables = ResultTables(
        manhattan=_thin_manhattan_points(variant_indices, neg_log10_p[order], variants, genome),
        qq=_thin_qq_points(neg_log10_p[order]),
        inflation=pd.DataFrame([summary]),
    )
    # A mixed model removes confounding by structure. Long LD then inflates the median without a known bound.
    return concat_tables(
        [
            tables,
            _report_untested(len(statistics) - len(tested)),
            _check_inflation(summary["inflation"], tested["n_effective"].max(), len(tested))
            if summary["model"] == "fixed"
            else None,
        ]
    )


def _check_inflation(inflation: float, effective_size: float, variant_count: int) -> Diagnostic | None:
    """Polygenicity gives 1 + n h² / segments (Yang et al. 2011). The limit is that at h² = 1, plus 0.1."""
    limit = 1.1 + effective_size / min(variant_count / VARIANTS_PER_SEGMENT, MAX_SEGMENTS)
    if inflation <= limit:
        return None
    return create_warning(
        "gwas_inflation",
        "The GWAS has a genomic inflation factor of {inflation:.2f}; polygenicity explains at most about "
        "{limit:.2f}. Population stratification or batch effects probably confound it, and any "
        "score fitted to it. Raise `pcs`, add the batch or centre to `covariates`, or, for relatedness, "
        "do not set `gwas.model: fixed`.",
        inflation=inflation,
        limit=limit,
    )


def _report_untested(variant_count: int) -> Diagnostic | None:
    template = (
        "Variants not tested in the GWAS (monomorphic or collinear with covariates): {variant_count:,}."
    )
    return (
        create_info("gwas_untested_variants", template, variant_count=variant_count)
        if variant_count
        else None
    )


def _thin_manhattan_points(
    variant_indices: Integers, neg_log10_p: Floats, variants: pd.DataFrame, genome: Genome
) -> pd.DataFrame:
    """Keep the top variant in each cell of a grid finer than a plotted point. `neg_log10_p` descends."""
    codes = genome.encode_chromosomes(variants["chromosome"])[variant_indices]
    positions = np.maximum(genome.impute_positions(variants)[variant_indices], 0)
    lengths = np.zeros(codes.max() + 1, np.int64)
    np.maximum.at(lengths, codes, positions + 1)
    columns = positions * MANHATTAN_COLUMNS // lengths.sum()
    levels = (np.log1p(neg_log10_p / 10) * 100).astype(np.int64)  # Steps of 0.1 near 0, tending to 1%.
    _, selected = np.unique((codes * MANHATTAN_COLUMNS + columns) * 2**16 + levels, return_index=True)
    selected = selected[np.lexsort((positions[selected], codes[selected]))]
    return pd.DataFrame(
        {
            "chromosome": genome.decode_chromosomes(codes[selected]),
            "position": positions[selected],
            "neg_log10_p": neg_log10_p[selected],
        }
    )


def _thin_qq_points(neg_log10_p: Floats) -> pd.DataFrame:
    """Keep ranks at even steps of expected -log10 p, so all of the top ones. `neg_log10_p` descends."""
    ranks = np.unique(np.rint(np.geomspace(1, len(neg_log10_p), QQ_POINTS)).astype(np.int64))[::-1]
    expected = -np.log10((ranks - 0.5) / len(neg_log10_p))
    return pd.DataFrame({"expected": expected, "observed": neg_log10_p[ranks - 1]})
