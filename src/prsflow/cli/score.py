"""`prsflow score`: apply scoring files to genotypes."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from prsflow.core.diagnostics import print_messages
from prsflow.core.errors import InputError
from prsflow.core.files import to_file_name, write_text
from prsflow.domain.settings import DEFAULT_GENOTYPE_OPTIONS, GenotypeOptions
from prsflow.harmonization.weights import HarmonizedWeights
from prsflow.io.genotypes.paths import FORMATS
from prsflow.io.tables.writing import write_table
from prsflow.scoring.files import list_scoring_inputs, score_genotype_files


def score_files(
    weights: Sequence[str],
    patterns: Sequence[str],
    output: Path,
    *,
    min_coverage: float,
    genome_build: str | None,
    logs: Path | None,
    threads: int,
    columns: Sequence[str] = (),
    chains: Sequence[str] = (),
    options: GenotypeOptions = DEFAULT_GENOTYPE_OPTIONS,
) -> None:
    """Write IID and a column per score to `output`. `columns` has entries of the form ROLE=NAME."""
    _validate_weights_arguments(weights)
    validate_output("--output", output)
    inputs = list_scoring_inputs(weights, _parse_columns(columns), min_coverage, genome_build)
    log_paths = {name: logs / f"{to_file_name(name)}.matching.tsv.gz" for name in inputs} if logs else {}
    for path in log_paths.values():
        validate_output("--logs", path)

    def write_log(name: str, match: HarmonizedWeights) -> None:
        write_output(match.log, log_paths[name], threads)

    table = score_genotype_files(
        inputs,
        patterns,
        genome_build=genome_build,
        options=options,
        chains=chains,
        threads=threads,
        on_match=write_log if logs else None,
    )
    write_output(table, output, threads)
    print_messages(f"Wrote the scores of {len(table):,} sample{'s' * (len(table) != 1)} to {output}")


def _parse_columns(entries: Sequence[str]) -> dict[str, str]:
    for entry in entries:
        if "=" not in entry:
            raise InputError(
                f"--columns '{entry}' is not ROLE=NAME. Write, for example, effect_weight=beta_auto."
            )
    return {role.strip(): name.strip() for role, _, name in (entry.partition("=") for entry in entries)}


def _validate_weights_arguments(weights: Sequence[str]) -> None:
    if len(set(weights)) < len(weights):
        raise InputError("A weights file is named twice. Name each once.")
    for name in weights:  # The shell expands `--genotypes chr*.bed` to one genotype file and many arguments.
        if name.endswith(tuple(FORMATS)):
            raise InputError(
                f"{name} is a genotype file, but was passed as a scoring file. --genotypes takes one path: "
                'for several files write "{chrom}" instead of *, or repeat the option.'
            )


def _get_checksum_path(path: Path) -> Path:
    """A table of scores resembles a table of phenotypes, so only a stored checksum identifies an output."""
    return path.with_name(f".{path.name}.prsflow")


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def validate_output(option: str, path: Path) -> None:
    """Raise `InputError` unless `path` is new, empty, or an unmodified output of this command."""
    if path.exists() and not path.is_file():
        raise InputError(f"{option} {path} is not a regular file. Name a file, such as scores.tsv.")
    if not path.exists() or not path.stat().st_size:
        return
    checksum_path = _get_checksum_path(path)
    if not (checksum_path.is_file() and checksum_path.read_bytes() == _compute_checksum(path).encode()):
        raise InputError(
            f"{option}: {path} would be overwritten, and is not an unmodified output of prsflow. "
            f"Change {option}, or delete the file."
        )


def write_output(table: pd.DataFrame, path: Path, threads: int) -> None:
    write_table(table, path, threads=threads)
    write_text(_get_checksum_path(path), _compute_checksum(path))
