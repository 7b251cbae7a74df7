"""Run one stage as a process, with its imports, input and output: stages.py STAGE ARGUMENTS...

Each calls the library as the workflow's job does, but reads the same text files as the peer.
"""

import gc
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prsflow.core.parallel import configure_process, count_available_cores

COVARIATES = ["age", "sex", *(f"axis{index}" for index in range(1, 11))]
TRAITS: dict[str, dict[str, Any]] = {
    "height": {"type": "quantitative"},
    "t2d": {"type": "binary", "prevalence": 0.1},
    "cad": {"type": "survival", "column": "cad_event", "time": "cad_years"},
}
KINSHIP_CUTOFF, PC_COUNT, REPLICATE_COUNT = 0.0884, 10, 1_000
CLUMP_R2, CLUMP_KB = 0.1, 250
THREADS = count_available_cores()


def read_trait(table_path, trait_name, genotyped_samples, **settings):
    from prsflow.config.study import Study
    from prsflow.domain.settings import TraitSettings
    from prsflow.io.phenotypes.reading import read_phenotypes

    study = Study(
        samples=table_path,
        covariates=COVARIATES,
        traits={trait_name: TraitSettings(**TRAITS[trait_name])},
        **settings,
    )
    phenotypes = read_phenotypes(study.phenotype_settings, genotyped_samples)
    sample_mask = phenotypes.exclusion_reasons == ""
    return phenotypes, phenotypes.build_trait_data(
        trait_name, phenotypes.declared_families, None, sample_mask
    )


def open_variant_subset(bed_path, list_path):
    """Return the genotypes, all sample indices, and the indices of the variant IDs in `list_path`."""
    import numpy as np

    from prsflow.io.genotypes.opening import open_genotypes

    genotypes = open_genotypes([Path(bed_path)])
    variant_indices = np.flatnonzero(genotypes.variants["id"].isin(Path(list_path).read_text().split()))
    return genotypes, np.arange(genotypes.sample_count), variant_indices


def run_association(genotypes_path, table_path, trait_name):
    import numpy as np

    from prsflow.gwas.association import run_gwas
    from prsflow.gwas.ssf import write_gwas
    from prsflow.io.genotypes.opening import open_with_temporary_cache

    with open_with_temporary_cache([genotypes_path], THREADS) as genotypes:
        _, trait = read_trait(table_path, trait_name, genotypes.samples)
        (statistics,) = run_gwas(genotypes, np.arange(genotypes.variant_count), [trait], THREADS)
    write_gwas(
        Path("prsflow.tsv.gz"),
        statistics,
        genotypes.variants,
        genome=genotypes.genome,
        trait=trait,
        genome_build=None,
        threads=THREADS,
    )


def run_clumping(bed_path, table_path):
    import numpy as np
    import pandas as pd

    from prsflow.io.genotypes.opening import open_genotypes
    from prsflow.io.tables.writing import write_table
    from prsflow.ld.matrix import open_ld, write_ld
    from prsflow.methods.clumping import find_clumps

    genotypes, ld_path = open_genotypes([Path(bed_path)]), Path("prsflow.ld")
    statistics = pd.read_csv(table_path, sep="\t", engine="pyarrow")
    variant_indices = statistics["variant_index"].to_numpy()
    sample_indices = np.arange(genotypes.sample_count)
    write_ld(
        ld_path, genotypes, variant_indices, sample_indices, with_correlations=False, seed=1, threads=THREADS
    )
    clumps = find_clumps(
        statistics, open_ld([ld_path]), p=1, r2=CLUMP_R2, window_kb=CLUMP_KB, threads=THREADS
    )
    write_table(genotypes.variants.take(clumps.variant_indices), "prsflow.tsv")


def run_kinship(bed_path, list_path):
    from prsflow.io.tables.writing import write_table
    from prsflow.qc import count_genotypes
    from prsflow.relatedness.kinship import find_relatives

    genotypes, sample_indices, variant_indices = open_variant_subset(bed_path, list_path)
    counts = count_genotypes(genotypes, variant_indices, sample_indices >= 0, THREADS)
    kinship = find_relatives(
        genotypes, counts, sample_indices, cutoff=KINSHIP_CUTOFF, seed=1, threads=THREADS
    )
    write_table(kinship.pairs, "prsflow.tsv")


def run_pca(bed_path, list_path):
    import pandas as pd

    from prsflow.ancestry.pca import compute_principal_components
    from prsflow.io.tables.writing import write_table

    genotypes, sample_indices, variant_indices = open_variant_subset(bed_path, list_path)
    components = compute_principal_components(
        genotypes, variant_indices, sample_indices, component_count=PC_COUNT, seed=1, threads=THREADS
    )
    write_table(pd.DataFrame(components.values).add_prefix("PC"), "prsflow.tsv")


def run_evaluation(table_path, trait_name):
    from prsflow.evaluation.bootstrap import run_bootstrap
    from prsflow.evaluation.suite import evaluate_target
    from prsflow.evaluation.target import Target
    from prsflow.io.tables.writing import write_table

    phenotypes, trait = read_trait(table_path, trait_name, None, scores={"score": {"column": "score"}})
    scores = {"score": phenotypes.scores["score"][trait.sample_indices]}
    target = Target(trait, scores, TRAITS[trait_name].get("prevalence"))
    shard = run_bootstrap(
        target, replicate_count=REPLICATE_COUNT, job_index=0, job_count=1, seed=1, threads=1
    )
    write_table(evaluate_target(target, [shard], quantile_count=10, threads=1)["metrics"], "prsflow.tsv")


def run_python_api(table_path):
    import pandas as pd

    import prsflow

    frame = pd.read_csv(table_path, sep="\t")
    print(prsflow.evaluate(frame, "t2d", score="score", covariates=COVARIATES, **TRAITS["t2d"]))


def run_harmonization(bed_path, table_path):
    from functools import partial

    from prsflow.harmonization.sumstats import harmonize_sumstats
    from prsflow.io.genotypes.opening import open_genotypes
    from prsflow.io.sumstats.metadata import SummaryStatisticsInput
    from prsflow.io.tables.writing import write_table

    genotypes = open_genotypes([Path(bed_path)])
    harmonized = harmonize_sumstats(
        SummaryStatisticsInput(path=table_path, columns={}, sample_size=None, needs_sample_size=True),
        genotypes.variants,
        partial(genotypes.compute_moments, threads=THREADS),
        genome=genotypes.genome,
        genome_build=None,
        min_coverage=0.75,
        threads=THREADS,
    )
    write_table(harmonized.log, "prsflow.tsv.gz", threads=THREADS)


STAGES: dict[str, Callable[..., None]] = {
    "gwas": run_association,
    "clumping": run_clumping,
    "kinship": run_kinship,
    "pcs": run_pca,
    "bootstrap": run_evaluation,
    "notebook": run_python_api,
    "matching": run_harmonization,
}

if __name__ == "__main__":
    configure_process()
    STAGES[sys.argv[1]](*sys.argv[2:])
    gc.freeze()
