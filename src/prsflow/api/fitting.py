"""A GWAS and weights in one process, with data frames in and out."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from prsflow.api.evaluation import Names, build_trait_settings
from prsflow.api.genotypes import GenotypeDataset, Table, create_scratch_directory, parse_settings, to_path
from prsflow.cohort.membership import build_cohort, code_large_strata
from prsflow.cohort.structure import CohortStructure, infer_structure
from prsflow.config.study import Study
from prsflow.core.arrays import Mask
from prsflow.core.diagnostics import format_diagnostics, print_messages
from prsflow.core.parallel import count_available_cores
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.results import ResultTables, concat_tables
from prsflow.gwas.association import scan_models
from prsflow.gwas.ssf import write_gwas
from prsflow.harmonization.sumstats import harmonize_sumstats
from prsflow.io.phenotypes.ids import compute_filter_mask
from prsflow.io.phenotypes.reading import read_phenotypes
from prsflow.io.scoring_files.writer import write_scoring_file
from prsflow.ld.matrix import open_ld, write_ld
from prsflow.methods.association import fit_association_model
from prsflow.methods.fitting import fit_trait_weights
from prsflow.qc import count_genotypes
from prsflow.stats.outcome_families import FamilyName

_TEXT_COLUMNS = ("chromosome", "chr_name", "id", "rsid", "rsID", "effect_allele", "other_allele")


def run_gwas(
    genotypes: GenotypeDataset,
    samples: Table,
    trait: str,
    type: FamilyName,
    *,
    covariates: Names | None = None,
    categorical: Names | None = None,
    pcs: int | None = None,
    model: Literal["auto", "mixed", "fixed"] = "auto",
    time: str | None = None,
    entry: str | None = None,
    exclude_prevalent: bool = False,
    transform: Literal["log", "inverse_normal"] | None = None,
    id_column: str | None = None,
    missing_values: Sequence[float | str] | None = None,
    qc: Mapping[str, Any] | None = None,
    seed: int = 1,
    threads: int | None = None,
) -> pd.DataFrame:
    """Run quality control, kinship, PCA and a GWAS in `samples`. Leave out the samples to be evaluated.

    Args:
        genotypes: From `read_genotypes`.
        samples: A data frame or a file with an ID column, the trait and the covariates.
        trait: The column of values, case status or event status.
        type: "quantitative", "binary" or "survival".
        covariates: Columns, or terms such as "age^2", to adjust for.
        categorical: Covariates whose numbers are category codes.
        pcs: The number of PCs to adjust for. Default: 10 if the variants describe ancestry.
        model: "auto" uses the mixed model if the samples are related or structured beyond their covariates.
        time: Survival: the column of event or censoring times.
        entry: Survival: the column of times at which follow-up began.
        exclude_prevalent: Survival: exclude samples whose time is negative or before `entry`.
        transform: Quantitative: the scale on which the trait is analysed.
        id_column: The column of IDs, if its name is unusual.
        missing_values: Codes that mean missing. `[]` declares that there are none.
        qc: The keys of a config's `qc`, such as {"maf": 0.05}.
        seed: The seed of every random choice.
        threads: Default: all cores. It never changes a result.

    Returns:
        A row per variant, with the columns of GWAS-SSF.

    Example:
        >>> genotypes = prsflow.read_genotypes("simulated/cohort.bed")
        >>> gwas = prsflow.run_gwas(genotypes, samples.head(1000), "height", "quantitative", covariates="sex")
        >>> list(gwas.columns[:6])
        ['chromosome', 'base_pair_location', 'effect_allele', 'other_allele', 'beta', 'standard_error']
    """
    options = {key: value for key, value in locals().items() if key not in ("genotypes", "trait", "threads")}
    dataset, threads = genotypes.opened, threads or count_available_cores()
    with create_scratch_directory() as directory:
        options |= {
            "samples": to_path(samples, directory / "samples.tsv"),
            "gwas": {"model": options.pop("model")},
        }
        study = parse_settings("run_gwas", genotypes, **build_trait_settings(trait, options))
        phenotypes = read_phenotypes(study.phenotype_settings, dataset.samples)
        structure = _find_structure(dataset, study, phenotypes.complete_masks[trait], study.pcs, threads)
        cohort = build_cohort(
            phenotypes,
            structure,
            split=study.split,
            needs_discovery=False,
            needs_tuning=False,
            overlap_files=(),
            id_column=study.id_column,
            is_human=dataset.genome.is_human,
            seed=seed,
        )
        data, indices = (
            code_large_strata(cohort.select_target_data(phenotypes, trait, {})[0]),
            structure.variant_indices,
        )
        _print_diagnostics(phenotypes.tables, structure.tables)
        null_model = fit_association_model(
            dataset, indices, data, model=study.gwas.model, seed=seed, threads=threads
        )
        (statistics,), path = scan_models(dataset, indices, [null_model], threads), directory / "gwas.tsv"
        write_gwas(path, statistics, dataset.variants, genome=dataset.genome, trait=data, genome_build=None)
        return _read_frame(path, "#NA")


def fit_weights(
    genotypes: GenotypeDataset,
    sumstats: Table,
    *,
    method: str = "bayes",
    p: float | None = None,
    r2: float | None = None,
    window_kb: float | None = None,
    n: float | None = None,
    columns: Mapping[str, str] | None = None,
    min_coverage: float | None = None,
    qc: Mapping[str, Any] | None = None,
    seed: int = 1,
    threads: int | None = None,
) -> pd.DataFrame:
    """Fit weights from summary statistics, with LD from `genotypes`. To tune a method, use `run_study`.

    Args:
        genotypes: From `read_genotypes`. They should have the ancestry of the GWAS. No outcome is read.
        sumstats: The result of `run_gwas`, or a data frame or a file in any recognised layout.
        method: "bayes", or "clump_threshold" with `p` and `r2`.
        p: "clump_threshold": the p-value threshold.
        r2: "clump_threshold": the clumping r2.
        window_kb: "clump_threshold": the radius of a clump.
        n: The effective sample size, if `sumstats` does not give it.
        columns: For a layout that is not recognised: the role of each column, as {"effect_allele": "A1"}.
        min_coverage: The minimum fraction of `sumstats` that the genotypes must have, as in a config.
        qc: The keys of a config's `qc`, such as {"variants": "hapmap3.txt"}.
        seed: The seed of the sampler.
        threads: Default: all cores. It never changes a result.

    Returns:
        A row per variant, with the columns of a PGS Catalog scoring file.

    Example:
        >>> genotypes = prsflow.read_genotypes("simulated/cohort.bed")
        >>> gwas = prsflow.run_gwas(genotypes, samples.head(1000), "height", "quantitative", covariates="sex")
        >>> weights = prsflow.fit_weights(genotypes, gwas, method="clump_threshold", p=0.01, r2=0.1)
        >>> "effect_weight" in weights
        True
    """
    score = {"method": method, "p": p, "r2": r2, "window_kb": window_kb, "n": n, "columns": columns}
    score = {
        key: value for key, value in (score | {"min_coverage": min_coverage}).items() if value is not None
    }
    dataset, threads = genotypes.opened, threads or count_available_cores()
    with create_scratch_directory() as directory:
        score["sumstats"] = to_path(sumstats, directory / "sumstats.tsv")
        study = parse_settings("fit_weights", genotypes, scores={"score": score}, qc=qc or {}, seed=seed)
        sample_mask = compute_filter_mask(study.sample_filter, dataset.samples["IID"])
        match = harmonize_sumstats(
            study.external_gwas["score"].sumstats,
            dataset.variants,
            partial(dataset.compute_moments, sample_mask=sample_mask, threads=threads),
            genome=dataset.genome,
            genome_build=study.genome_build,
            min_coverage=study.scores["score"].min_coverage,
            threads=threads,
        )
        structure = _find_structure(dataset, study, sample_mask, None, threads)
        write_ld(
            directory / "cohort.ld",
            dataset,
            np.intersect1d(structure.variant_indices, match.statistics["variant_index"]),
            np.flatnonzero(sample_mask & (structure.exclusion_reasons == "")),
            pcs=structure.pcs,
            with_correlations=study.requirements.needs_correlations,
            seed=seed,
            threads=threads,
        )
        weights, results = fit_trait_weights(
            "",
            scores=study.scores,
            seed=seed,
            genotypes=dataset,
            ld=open_ld([directory / "cohort.ld"]),
            passing_indices=None,
            fits=None,
            gwas={},
            external_statistics={"score": match.statistics},
            external_weights={},
            threads=threads,
        )
        _print_diagnostics(match.tables, results)
        path = directory / "weights.txt"
        write_scoring_file(
            path, weights["", "score"][-1], dataset.variants, name="score", trait="", genome_build=None
        )
        return _read_frame(path, "")


def _find_structure(
    genotypes: Genotypes, study: Study, sample_mask: Mask, pc_count: int | None, threads: int
) -> CohortStructure:
    return infer_structure(
        genotypes,
        count_genotypes(genotypes, np.arange(genotypes.variant_count), sample_mask, threads),
        sample_mask,
        qc=study.qc,
        pc_count=pc_count,
        max_kinship=study.split.max_kinship if study.traits else None,
        requires_variants=True,
        min_cell_count=study.min_cell_count,
        seed=study.seed,
        threads=threads,
    )


def _print_diagnostics(*results: ResultTables) -> None:
    print_messages(*format_diagnostics(concat_tables(results).diagnostics))


def _read_frame(path: Path, missing: str) -> pd.DataFrame:
    with path.open(encoding="utf-8") as file:
        preamble_length = next(index for index, line in enumerate(file) if not line.startswith("#"))
    types = dict.fromkeys(_TEXT_COLUMNS, "str")
    return pd.read_csv(
        path, sep="\t", skiprows=preamble_length, dtype=types, na_values=[missing], keep_default_na=False
    )
