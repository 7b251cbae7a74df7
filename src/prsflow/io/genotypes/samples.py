"""The sample table of a genotype file, from a .fam, .psam or .sample file or from IDs alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from prsflow.core.arrays import Integers
from prsflow.core.errors import InputError
from prsflow.io.genotypes.sidecars import ColumnLocator, read_columns
from prsflow.io.tables.cells import MISSING_TOKENS, mask_missing, to_string_array
from prsflow.io.tables.streams import open_binary

_MALE_TOKENS, _FEMALE_TOKENS = ("1", "m", "male"), ("2", "f", "female")
_MIN_COMMON_FRACTION = 0.6


@dataclass(frozen=True)
class SampleBatch:
    """Files with samples in common: those in all of them, and their indices in each. Others are counted."""

    file_indices: list[int]
    samples: pd.DataFrame
    sample_orders: list[Integers]
    excluded_count: int


@dataclass(frozen=True)
class _FileContent:
    """A cache key that compares files by their bytes."""

    data: bytes
    path: Path = field(compare=False)


def build_sample_table(path: Path, ids: Any, family_ids: Any = "0", sex: Any = "0") -> pd.DataFrame:
    """Return FID, IID and sex. Samples are keyed by IID alone, so a duplicate IID is an error."""
    samples = pd.DataFrame({"FID": family_ids, "IID": ids, "sex": sex}, dtype="str")
    if samples.empty:
        raise InputError(f"{path} has no samples. Use a file with genotypes, not a sites-only file.")
    duplicate_ids = samples["IID"][samples["IID"].duplicated()].unique()
    if len(duplicate_ids):
        raise InputError(
            f"{path}: {len(duplicate_ids):,} IID(s) appear more than once, such as "
            f"{_format_examples(duplicate_ids)}. Samples are matched by IID alone, regardless of FID. Make "
            "the IIDs unique, for example as FID_IID, here and in the sample tables."
        )
    tokens = samples["sex"].str.lower()
    return samples.assign(sex=np.select([tokens.isin(_MALE_TOKENS), tokens.isin(_FEMALE_TOKENS)], [1, 2], 0))


def read_plink_samples(path: Path) -> pd.DataFrame:
    """Read a .fam or .psam file."""
    with open_binary(path) as file:
        return _parse_plink_samples(_FileContent(file.read(), path)).copy()


@lru_cache(maxsize=1)
def _parse_plink_samples(content: _FileContent) -> pd.DataFrame:
    """Cached, because every chromosome has a copy of the same file."""
    table = _read_table(content.path, partial(_locate_plink_columns, content.path))
    return build_sample_table(content.path, **table)


def read_oxford_samples(path: Path) -> pd.DataFrame:
    """Read a .sample file: a header, a line of column types that starts with 0, then the samples."""
    table = _read_table(path, _locate_oxford_columns)
    if table["ids"].iloc[0] != "0":
        raise InputError(
            f"{path}: the second line must give the column types, as in '0 0 0 D'. Add that line."
        )
    return build_sample_table(path, **table.iloc[1:].reset_index(drop=True))


def group_files(paths: Sequence[Path], tables: Sequence[pd.DataFrame]) -> list[SampleBatch]:
    """Partition files into batches, such that no sample is in two batches."""
    file_groups: list[list[int]] = []
    group_by_id: dict[str, int] = {}
    for file_index, table in enumerate(tables):
        if file_index and table["IID"].equals(tables[file_index - 1]["IID"]):
            next(group for group in file_groups if file_index - 1 in group).append(file_index)
            continue
        ids = table["IID"].tolist() if len(tables) > 1 else []
        group_indices = sorted({group_by_id[iid] for iid in ids if iid in group_by_id})
        if len(group_indices) > 1:
            first_path, second_path = (paths[file_groups[index][0]] for index in group_indices[:2])
            raise InputError(
                f"{paths[file_index]} has samples of both {first_path} and {second_path}, which have none in "
                "common. Divide all chromosomes into the same batches of samples, or merge the batches."
            )
        if not group_indices:
            file_groups.append([])
        group_index = group_indices[0] if group_indices else len(file_groups) - 1
        file_groups[group_index].append(file_index)
        group_by_id.update(dict.fromkeys(ids, group_index))
    return [_intersect_samples(file_indices, paths, tables) for file_indices in file_groups]


def concat_samples(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, ignore_index=True)


def _intersect_samples(
    file_indices: list[int], paths: Sequence[Path], all_tables: Sequence[pd.DataFrame]
) -> SampleBatch:
    """Keep the first file's order. Any file may supply a sex; FIDs are from that with most relatives."""
    tables = [all_tables[index] for index in file_indices]
    ids = tables[0]["IID"]
    orders = [
        np.arange(len(ids)) if table["IID"].equals(ids) else pd.Index(table["IID"]).get_indexer(ids)
        for table in tables
    ]
    is_common = np.min(orders, axis=0) >= 0
    orders, common_count = [order[is_common] for order in orders], int(is_common.sum())
    excluded_ids = pd.concat(
        [table["IID"].drop(order) for table, order in zip(tables, orders, strict=True)]
    ).unique()
    if common_count < _MIN_COMMON_FRACTION * max(map(len, tables)):
        sizes = sorted((len(all_tables[index]), index) for index in file_indices)
        raise InputError(
            f"{paths[sizes[0][1]]} ({sizes[0][0]:,} samples) and {paths[sizes[-1][1]]} ({sizes[-1][0]:,}) "
            f"have different samples: {len(excluded_ids):,} are not in every file, such as "
            f"{_format_examples(excluded_ids)}, and only {common_count:,} would remain. List the files in "
            "`genotypes` without the smaller one, or subset all to the same samples with plink2 --keep."
        )
    samples = tables[0][is_common].reset_index(drop=True)
    sex = samples["sex"].to_numpy()
    for order, table in zip(orders, tables, strict=True):
        sex = np.where(sex == 0, table["sex"].to_numpy()[order], sex)
    family_index = (
        int(np.argmax([_count_relatives(table["FID"]) for table in tables])) if len(tables) > 1 else 0
    )
    samples = samples.assign(sex=sex, FID=tables[family_index]["FID"].array.take(orders[family_index]))
    return SampleBatch(file_indices, samples, orders, len(excluded_ids))


def find_first_family_member(family_ids: pa.Array) -> Integers:
    """Return the index of the first sample with the same FID.

    An FID that is missing, 0 or -9, or that is common to all samples, declares no family.
    """
    sample_indices = np.arange(len(family_ids))
    if pc.count_distinct(family_ids).as_py() < 2:
        return sample_indices
    family_ids = mask_missing(family_ids, (*MISSING_TOKENS, "0", "-9"))
    first_indices = pc.index_in(family_ids, family_ids, skip_nulls=True).fill_null(-1).to_numpy()
    return np.where(first_indices < 0, sample_indices, first_indices)


def _count_relatives(family_ids: pd.Series) -> int:
    """Count the samples that have the FID of an earlier sample."""
    first_indices = find_first_family_member(to_string_array(family_ids))
    return int(np.count_nonzero(first_indices != np.arange(len(family_ids))))


def _read_table(path: Path, locate_columns: ColumnLocator) -> pd.DataFrame:
    return pa.concat_tables(map(pa.table, read_columns(path, locate_columns))).to_pandas()


def _locate_plink_columns(path: Path, first_line: list[str]) -> tuple[dict[str, int], bool]:
    names = [name.removeprefix("#").upper() for name in first_line]
    if "IID" in names[:2]:
        header_names = {"family_ids": "FID", "ids": "IID", "sex": "SEX"}
        return {column: names.index(name) for column, name in header_names.items() if name in names}, True
    if len(first_line) < 5:
        raise InputError(
            f"{path}: the first line has {len(first_line)} column(s). Expected FID, IID, father, mother, sex "
            "and phenotype, delimited by tabs or spaces, or a header that starts with #FID or #IID."
        )
    return {"family_ids": 0, "ids": 1, "sex": 4}, False


def _locate_oxford_columns(first_line: list[str]) -> tuple[dict[str, int], bool]:
    names = [name.upper() for name in first_line]
    indices = {"family_ids": 0, "ids": 1} if names[1:2] in (["ID_2"], ["ID2"], ["IID"]) else {"ids": 0}
    return indices | ({"sex": names.index("SEX")} if "SEX" in names else {}), True


def _format_examples(ids: Any) -> str:
    return ", ".join(f"'{sample_id}'" for sample_id in ids[:3])
