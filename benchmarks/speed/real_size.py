"""The commonest study, and a mixed-model GWAS, at their real sizes and at fractions of the variants."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.speed.genome import SimulatedGenome, compute_loci
from benchmarks.speed.harness import Harness, Shape
from benchmarks.speed.inputs import Cohort, load_into_page_cache
from benchmarks.speed.study import print_rule_table, time_study
from prsflow.io.tables.writing import write_table
from prsflow.simulate.chromosomes import compute_mean_spacing

HAPMAP3_VARIANT_COUNT = 1_100_000
GWAS_SAMPLE_COUNTS = {"a": 300_000, "b": 80_000}
SMALL_SCORE_COUNT, LARGE_SCORE_COUNT = 85, 15
ABSENT_FRACTION = 0.05  # Of each scoring file's variants.
MAX_STUDY_MINUTES = 20
_SCORING_COLUMNS = {
    **{"rsid": "rsID", "chromosome": "chr_name", "base_pair_location": "chr_position"},
    **{"effect_allele": "effect_allele", "other_allele": "other_allele", "beta": "effect_weight"},
}
# The shape, the config, and the targets of `prsflow run`.
Run = tuple[Shape, dict[str, Any], list[str]]


def _scale_shape(shape: Shape, fraction: float) -> Shape:
    return shape._replace(variant_count=round(fraction * shape.variant_count))


def _prepare_study(harness: Harness, fraction: float) -> Run:
    """A fraction shortens the chromosomes and shrinks the GWAS, to keep the LD and the signal per variant."""
    shape = _scale_shape(harness.size.real_study, fraction)
    directory = harness.work_directory / f"imputed{shape.sample_count}x{shape.variant_count}"
    gwas_paths = [directory / f"gwas_{name}.tsv.gz" for name in GWAS_SAMPLE_COUNTS]
    score_paths = [
        directory / f"PGS{900_001 + index}.txt.gz" for index in range(SMALL_SCORE_COUNT + LARGE_SCORE_COUNT)
    ]
    if not (directory / "phenotypes.tsv").exists():  # It is written last.
        directory.mkdir(parents=True, exist_ok=True)
        spacing = compute_mean_spacing(HAPMAP3_VARIANT_COUNT)
        genome = SimulatedGenome(harness.seed, shape.variant_count, spacing, ancestry_count=3)
        for index, (path, count) in enumerate(zip(gwas_paths, GWAS_SAMPLE_COUNTS.values(), strict=True)):
            statistics = genome.draw_gwas(index, count * shape.variant_count // HAPMAP3_VARIANT_COUNT)
            absent_count = round(fraction * harness.size.sumstats_row_count) - len(statistics)
            absent_rows = genome.draw_absent_rows(statistics, absent_count, path.name)
            write_table(_sort_rows(statistics, absent_rows), path, digits=5, threads=harness.threads)
            if not index:
                _write_scoring_files(genome, statistics, absent_rows, score_paths)
        panel = genome.write_samples(directory / "panel.bed", shape.sample_count // 4, is_panel=True)
        write_table(panel[["IID"]].assign(population=panel["ancestry"]), directory / "labels.tsv")
        phenotypes = genome.write_samples(directory / "cohort.pgen", shape.sample_count)
        write_table(phenotypes, directory / "phenotypes.tsv")
    load_into_page_cache(*directory.iterdir())
    scores = {
        "ensemble": {"method": "ensemble"},
        "joint": {"method": "bayes", "sumstats": list(map(str, gwas_paths)), "overlap": "none"},
        **{path.name.split(".")[0]: {"weights": str(path), "overlap": "none"} for path in score_paths},
    }
    config = {
        "genotypes": str(directory / "cohort.pgen"),
        "samples": str(directory / "phenotypes.tsv"),
        "reference": {"genotypes": str(directory / "panel.bed"), "labels": str(directory / "labels.tsv")},
        "scores": scores,
    }
    return shape, config, []


def _sort_rows(*tables: pd.DataFrame) -> pd.DataFrame:
    rows = pd.concat(tables, ignore_index=True)
    return rows.take(np.argsort(compute_loci(rows), kind="stable"))


def _write_scoring_files(
    genome: SimulatedGenome, statistics: pd.DataFrame, absent_rows: pd.DataFrame, paths: Sequence[Path]
) -> None:
    """At full size, small files have 20 to 10,000 variants and large ones 200,000 to 1 million."""
    rng = genome.create_stream("scoring files")
    sizes = np.r_[np.geomspace(20, 1e4, SMALL_SCORE_COUNT), np.geomspace(2e5, 1e6, LARGE_SCORE_COUNT)]
    sizes = np.maximum(sizes * genome.variant_count / HAPMAP3_VARIANT_COUNT, 20)
    for path, size in zip(paths, rng.permutation(sizes), strict=True):
        rows = _sort_rows(
            statistics.sample(min(round((1 - ABSENT_FRACTION) * size), len(statistics)), random_state=rng),
            absent_rows.sample(round(ABSENT_FRACTION * size), random_state=rng),
        )
        rows["beta"] += rng.normal(0, rows["standard_error"])
        # A weight on a rare variant would otherwise dominate a small file's total.
        rows["beta"] *= rows["standard_error"].min() / rows["standard_error"]
        preamble = (
            "###PGS CATALOG SCORING FILE - see https://www.pgscatalog.org/downloads/#dl_ftp_scoring\n"
            f"#format_version=2.0\n#pgs_id={path.name.split('.')[0]}\n#trait_reported=Height\n"
            f"#weight_type=beta\n#genome_build=NR\n#variants_number={len(rows)}"
        )
        table = rows[list(_SCORING_COLUMNS)].rename(columns=_SCORING_COLUMNS)
        write_table(table, path, preamble=preamble, digits=6)


def _prepare_mixed_model(harness: Harness, fraction: float) -> Run:
    cohort = Cohort.from_shape(harness, _scale_shape(harness.size.mixed_model, fraction))
    config = {
        "genotypes": str(cohort.bed_path),
        "samples": str(cohort.directory / "phenotypes.tsv"),
        "gwas": {"model": "mixed"},
    }
    return cohort.shape, config, ["gwas/height.tsv.gz"]


ROWS: dict[str, Callable[[Harness, float], Run]] = {"study": _prepare_study, "mixed": _prepare_mixed_model}


def print_tables(
    harness: Harness, rows: Sequence[str], fractions: Sequence[float], generate_only: bool
) -> None:
    """Print a table of rules for each of `rows`, with columns for each of `fractions`."""
    for row in rows:
        runs = {}
        for fraction in sorted(fractions):
            shape, config, targets = ROWS[row](harness, fraction)
            config |= {"covariates": ["age", "sex"], "traits": {"height": {"type": "quantitative"}}}
            path = harness.write_config(f"real-{row}{shape.variant_count}", config)
            if not generate_only:
                runs[shape] = time_study(harness, path, *targets)
        if runs:
            print(f"\nreal-size/{row}")
            print_rule_table(runs)
        if runs and row == "study":
            minutes = max(timing.seconds for timing, _ in runs.values()) / 60
            print(
                f"\n{minutes:.1f} minutes; at the full size the target is {MAX_STUDY_MINUTES} on two cores."
            )
