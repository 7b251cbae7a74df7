"""Genotypes and scores, with arrays and data frames in and out.

A data frame passes through a temporary file, so that it meets the same readers and checks as a user's file.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal
from weakref import finalize

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from prsflow.api.evaluation import to_plain_values
from prsflow.config.loading import parse_study
from prsflow.config.study import Study
from prsflow.core.errors import InputError
from prsflow.core.parallel import count_available_cores
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.io.genotypes.opening import open_with_temporary_cache, validate_files
from prsflow.io.genotypes.paths import expand_paths
from prsflow.io.scoring_files.catalog import ScoringFileInput
from prsflow.io.tables.writing import write_table
from prsflow.scoring.files import list_scoring_inputs, score_genotype_files

type Table = pd.DataFrame | str | Path
_VARIANT_COLUMNS = ["chromosome", "position", "id", "other_allele", "effect_allele"]


class GenotypeDataset:
    """The result of `read_genotypes`. The genotypes stay on disk, and are read block by block.

    Attributes:
        samples: FID, IID and sex, in file order.
        variants: chromosome, position, id, effect_allele (the counted allele), other_allele and info.
    """

    def __init__(self, settings: Mapping[str, Any], resources: ExitStack) -> None:
        self._settings = {key: value for key, value in to_plain_values(settings).items() if value is not None}
        self._resources = resources
        finalize(self, resources.close)

    @cached_property
    def opened(self) -> Genotypes:
        study, threads = Study.model_validate(self._settings), count_available_cores()
        opener = open_with_temporary_cache(study.genotypes, threads, options=study.genotype_options)
        return self._resources.enter_context(opener)

    @property
    def samples(self) -> pd.DataFrame:
        return self.opened.samples.copy()

    @property
    def variants(self) -> pd.DataFrame:
        return self.opened.variants[[*_VARIANT_COLUMNS, "info"]]

    def __repr__(self) -> str:
        return f"GenotypeDataset({self._settings['genotypes']!r})"


def read_genotypes(
    source: str | Path | Sequence[str | Path] | np.ndarray,
    *,
    variants: pd.DataFrame | None = None,
    sample_ids: ArrayLike | None = None,
    genome_build: Literal["GRCh37", "GRCh38"] | None = None,
    autosomes: int | None = None,
    fasta: str | Path | None = None,
    missing_calls: Literal["impute", "reference"] | None = None,
) -> GenotypeDataset:
    """Open genotype files of any supported format, or wrap an array of dosages.

    Args:
        source: A .bed, .pgen, .bgen, .vcf.gz or .bcf file; a list of them; a path with `{chrom}`; or an array
            of shape (samples, variants) that counts each effect allele from 0 to 2, with NaN for missing.
        variants: For an array: a row per column, with chromosome, position, id, effect_allele, other_allele.
        sample_ids: For an array: an ID per row.
        genome_build: The genotypes' build.
        autosomes: The number of autosomes, if the genome is not human and its chromosomes are numbered.
        fasta: The reference sequence, which supplies REF at the sites that a sequencing VCF omits.
        missing_calls: "reference" for VCFs that were merged from variant-only files.

    Returns:
        A `GenotypeDataset` for `run_gwas`, `fit_weights` and `compute_scores`.

    Example:
        >>> genotypes = prsflow.read_genotypes("simulated/cohort.bed")
        >>> list(genotypes.samples.columns)
        ['FID', 'IID', 'sex']
    """
    resources = ExitStack()
    if isinstance(source, np.ndarray):
        path = resources.enter_context(create_scratch_directory()) / "array.pgen"
        source = _write_pgen(path, source, variants, sample_ids)
    elif variants is not None or sample_ids is not None:
        raise InputError("`variants` and `sample_ids` describe an array. Remove them for a genotype file.")
    settings = {
        "genotypes": source,
        "genome_build": genome_build,
        "fasta": fasta,
        "missing_calls": missing_calls,
    }
    dataset = GenotypeDataset(settings | {"genome": autosomes and {"autosomes": autosomes}}, resources)
    study = parse_settings("read_genotypes", dataset, scores={"score": {"weights": "any file"}})
    validate_files(expand_paths(study.genotypes), study.genotype_options)
    return dataset


def compute_scores(
    genotypes: GenotypeDataset,
    weights: Table | Mapping[str, Table],
    *,
    columns: Mapping[str, str] | None = None,
    min_coverage: float = 0.75,
    threads: int | None = None,
) -> pd.DataFrame:
    """Apply weights to genotypes, as `prsflow score` does.

    Args:
        genotypes: From `read_genotypes`.
        weights: The result of `fit_weights`, a data frame, a scoring file or a PGS Catalog ID; or a mapping
            of score names to any of these.
        columns: For a layout that is not recognised: the role of each column, as {"effect_weight": "beta"}.
        min_coverage: Stop if less of a score, by count or by weight, is in the genotypes.
        threads: Default: all cores. It never changes a result.

    Returns:
        IID, and a column of raw sums per score. A single score is named "score".

    Example:
        >>> genotypes = prsflow.read_genotypes("simulated/cohort.bed")
        >>> list(prsflow.compute_scores(genotypes, {"published": "simulated/published.txt.gz"}).columns)
        ['IID', 'published']
    """
    study = Study.model_validate(genotypes._settings)
    inputs: dict[str, ScoringFileInput] = {}
    with create_scratch_directory() as directory:
        for index, (name, table) in enumerate(
            (weights if isinstance(weights, Mapping) else {"score": weights}).items()
        ):
            path = to_path(table, directory / f"weights_{index + 1}.tsv")
            scores = list_scoring_inputs([path], dict(columns or {}), min_coverage, study.genome_build)
            inputs |= {
                f"{name}.{label}" if len(scores) > 1 else name: score for label, score in scores.items()
            }
        return score_genotype_files(
            inputs,
            study.genotypes,
            genome_build=study.genome_build,
            options=study.genotype_options,
            threads=threads or count_available_cores(),
        ).reset_index(drop=True)


def parse_settings(function: str, dataset: GenotypeDataset, **settings: Any) -> Study:
    return parse_study(dataset._settings | to_plain_values(settings), f"prsflow.{function}")


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="prsflow-") as directory:
        yield Path(directory)


def to_path(table: Table, path: Path) -> str:
    if not isinstance(table, pd.DataFrame):
        return str(table)
    write_table(table.reset_index(drop=table.index.name in (None, *table.columns)), path, digits=17)
    return str(path)


def _write_pgen(
    path: Path, dosages: np.ndarray, variants: pd.DataFrame | None, sample_ids: ArrayLike | None
) -> Path:
    import pgenlib

    if variants is None or sample_ids is None or not set(_VARIANT_COLUMNS) <= set(variants.columns):
        raise InputError(
            f"An array requires `sample_ids`, and `variants` with the columns {_VARIANT_COLUMNS}."
        )
    ids = np.asarray(sample_ids)
    if dosages.shape != (len(ids), len(variants)):
        raise InputError(
            f"The array has the shape {dosages.shape}, not (samples, variants) = {len(ids), len(variants)}."
        )
    with pgenlib.PgenWriter(bytes(path), len(ids), len(variants), dosage_present=True) as writer:
        for index, column in enumerate(dosages.T):
            if ((column < 0) | (column > 2)).any():
                raise InputError(
                    f"Column {index} of the array has a value outside 0 to 2. Write NaN for missing."
                )
            writer.append_dosages(np.nan_to_num(column.astype(np.float64), nan=-9))
    header = ["#CHROM", "POS", "ID", "REF", "ALT"]
    variants[_VARIANT_COLUMNS].to_csv(
        path.with_suffix(".pvar"), sep="\t", header=header, index=False, na_rep="0"
    )
    pd.DataFrame({"#IID": ids}).to_csv(path.with_suffix(".psam"), sep="\t", index=False)
    return path
