"""Convert the loci of an external file to the genotypes' genome build, with UCSC chain files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from prsflow.core.arrays import Integers
from prsflow.core.errors import InputError
from prsflow.domain.genome import Genome
from prsflow.io.tables.streams import open_binary

_BUILDS_BY_CHR1_LENGTH = {247_249_719: "NCBI36", 249_250_621: "GRCh37", 248_956_422: "GRCh38"}
_CHAIN_HEADER = re.compile(
    rb"^chain\s+\S+\s+(\S+)\s+(\d+)\s+[+-]\s+\d+\s+\d+\s+(\S+)\s+(\d+)\s", re.MULTILINE
)
_PROBE_BYTES = 2**20


class LiftoverStatus(IntEnum):
    """The match log has the names in lower case."""

    LIFTED = 0
    STRAND_CHANGED = 1
    UNMAPPED = 2


@dataclass(frozen=True)
class Chain:
    """A chain file. The builds are those of the lengths that it gives for chromosome 1, or None."""

    path: Path
    source_build: str | None
    target_build: str | None


def lift_positions(
    chain_path: Path, codes: Integers, positions: Integers, genome: Genome
) -> tuple[Integers, Integers, Integers]:
    """Return the new chromosome codes, the new positions and each `LiftoverStatus`.

    A position with no image, or with several, is unmapped and gets 0 for both.
    """
    lifter = _load_lifter(chain_path)
    names, lifted_positions = np.full(len(codes), "0", object), np.zeros(len(codes), np.int64)
    is_reversed = np.zeros(len(codes), bool)
    for code in np.unique(codes[codes > 0]):
        name = genome.chromosome_names[code]
        target, rows = (
            lifter["M" if name == "MT" and "MT" not in lifter else name],
            np.flatnonzero(codes == code),
        )
        images = [target[position] for position in positions[rows].tolist()]
        is_unique = np.array([len(image) == 1 for image in images])
        if is_unique.any():
            rows = rows[is_unique]
            contigs, new_positions, strands = zip(
                *(image[0] for image in images if len(image) == 1), strict=True
            )
            names[rows], lifted_positions[rows] = contigs, new_positions
            is_reversed[rows] = np.array(strands) == "-"
    lifted_codes = genome.encode_chromosomes(names).astype(np.int64)
    status = np.where(lifted_codes == 0, LiftoverStatus.UNMAPPED, is_reversed).astype(np.int8)
    return lifted_codes, lifted_positions * (lifted_codes > 0), status


def open_chain(path: Path) -> Chain:
    """Chains are sorted by score, so chromosome 1 is within the first bytes."""
    with open_binary(path) as file:
        headers = _CHAIN_HEADER.findall(file.read(_PROBE_BYTES))
    if not headers:
        raise InputError(f"{path} is not a chain file. Set `chains` to one such as hg19ToHg38.over.chain.gz.")
    builds = [
        next(
            (
                _BUILDS_BY_CHR1_LENGTH.get(int(header[side + 1]))
                for header in headers
                if header[side] in (b"1", b"chr1")
            ),
            None,
        )
        for side in (0, 2)
    ]
    return Chain(path, *builds)


def list_chains(paths: Sequence[str], file_build: str | None, genome_build: str | None) -> list[Chain]:
    """Return the chains that the declared builds allow: of `paths` or, if there are none, the cached one."""
    if file_build and file_build == genome_build:
        return []
    if not paths and file_build and genome_build:
        from prsflow.io.scoring_files.catalog import get_chain_path  # Imports pydantic.

        cached_path = get_chain_path(file_build, genome_build)
        return [open_chain(cached_path)] if cached_path.is_file() else []
    return [
        chain
        for chain in map(open_chain, map(Path, paths))
        if _is_consistent(chain.source_build, file_build) and _is_consistent(chain.target_build, genome_build)
    ]


def _is_consistent(first_build: str | None, second_build: str | None) -> bool:
    return not (first_build and second_build) or first_build == second_build


@cache
def _load_lifter(path: Path) -> Any:
    from liftover import ChainFile

    try:
        return ChainFile(str(path), one_based=True)
    except (ValueError, RuntimeError, OSError) as error:
        raise InputError(f"{path} is not a valid chain file ({error}). Download it again.") from error
