"""Parse the rows of a scoring file into the contribution of 0, 1 and 2 copies of the effect allele."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.core.errors import InputError
from prsflow.io.external import Batch, ExternalFile, count_rows, parse_id_alleles
from prsflow.io.scoring_files.header import COMPLEX_ROLES, DOSAGE_ROLES, ScoringFile
from prsflow.io.tables.cells import MISSING_TOKENS, mask_missing

NUMERIC_ROLES = {"position", "frequency"}
EFFECT_TYPES = ("additive", "dominant", "recessive")
DOSAGE_CODING = np.array([[0.0, 1, 2], [0, 1, 1], [0, 0, 1]])  # One row per effect type.


class WeightsBatch(NamedTuple):
    """The weights of one batch.

    `by_dosage` is [rows, 3], for 0, 1 and 2 copies of the effect allele. `effect_types` indexes EFFECT_TYPES.
    `is_complex` marks haplotypes, diplotypes and interactions.
    """

    by_dosage: Floats
    effect_types: Integers
    has_weight: Mask
    is_complex: Mask


def iter_scoring_batches(file: ScoringFile) -> Iterator[Batch]:
    """Yield the rows of the selected score. Raise `InputError` at the end if the file is truncated."""
    row_count = 0
    for batch in file.iter_batches():
        row_count += count_rows(batch)
        batch = _select_score_rows(file, batch)
        # A complex row lists several positions and frequencies, as in 123_x_456.
        if (is_complex := _parse_complex_flags(file, batch)).any():
            batch |= {role: pc.if_else(is_complex, "", batch[role]) for role in batch.keys() & NUMERIC_ROLES}
        if "frequency" in batch:
            batch["frequency"] = pc.if_else(pc.equal(batch["frequency"], "NR"), "", batch["frequency"])
        yield _derive_other_allele(_merge_harmonized_columns(batch))
    declared_count = file.metadata.get("variants_number", "")
    if declared_count.isdecimal() and row_count < int(declared_count):
        raise InputError(
            f"{file.path}: the header declares {int(declared_count):,} variants, but the file has "
            f"{row_count:,}. Copy or download it again. If rows were removed on purpose, delete the line "
            "#variants_number."
        )


def parse_weights(file: ExternalFile, batch: Batch) -> WeightsBatch:
    weight = (
        file.parse_log_ratios(batch, "odds_ratio")
        if "odds_ratio" in batch
        else file.parse_numbers(batch, "effect_weight")
    )
    if np.isinf(weight).any():
        raise InputError(
            f"{file.describe_column('effect_weight')}: a weight is infinite. Correct it, or remove its row."
        )
    effect_types = _parse_effect_types(file, batch)
    by_dosage = weight[:, None] * DOSAGE_CODING.take(effect_types, axis=0)
    has_weight = np.isfinite(weight)
    if batch.keys() >= set(DOSAGE_ROLES):
        dosage_weights = np.column_stack([file.parse_numbers(batch, role) for role in DOSAGE_ROLES])
        has_dosage_weights = np.isfinite(dosage_weights).all(axis=1)
        by_dosage[has_dosage_weights] = dosage_weights[has_dosage_weights]
        has_weight |= has_dosage_weights
    return WeightsBatch(by_dosage, effect_types, has_weight, _parse_complex_flags(file, batch))


def _select_score_rows(file: ScoringFile, batch: Batch) -> Batch:
    """In a file with a column per score, 0 or an empty cell means that a variant is not in that score."""
    if file.accession is not None:
        mask = pc.equal(batch["accession"], file.accession)
    elif file.has_column_per_score:
        mask = pa.array(np.nan_to_num(file.parse_numbers(batch, "effect_weight")) != 0)
    else:
        return batch
    return {role: column.filter(mask) for role, column in batch.items()}


def _derive_other_allele(batch: Batch) -> Batch:
    if "other_allele" in batch or "id" not in batch or pc.all(pc.ascii_is_alnum(batch["id"])).as_py():
        return batch
    first, second = parse_id_alleles(batch["id"])
    effect_allele = pc.ascii_upper(batch["effect_allele"])
    other_allele = pc.if_else(pc.equal(effect_allele, second), first, "")
    return batch | {"other_allele": pc.if_else(pc.equal(effect_allele, first), second, other_allele)}


def _merge_harmonized_columns(batch: Batch) -> Batch:
    """Prefer the catalog's current rsID, and fall back on its inferred other allele if that is unique."""
    empty_column = pa.repeat("", count_rows(batch))
    if "harmonized_id" in batch:
        batch["id"] = pc.coalesce(mask_missing(batch["harmonized_id"]), batch.get("id", empty_column))
    if "inferred_allele" in batch:
        batch["other_allele"] = pc.coalesce(
            mask_missing(batch.get("other_allele", empty_column)), batch["inferred_allele"]
        )
    if "other_allele" in batch:
        is_multiallelic = pc.or_(*(pc.match_substring(batch["other_allele"], text) for text in "/,"))
        batch["other_allele"] = pc.if_else(is_multiallelic, "", batch["other_allele"])
    return batch


def _parse_effect_types(file: ExternalFile, batch: Batch) -> Integers:
    is_dominant, is_recessive = (_parse_flags(file, batch, role) for role in ("is_dominant", "is_recessive"))
    if (is_dominant & is_recessive).any():
        raise InputError(
            f"{file.describe_column('is_dominant')}: a row is both dominant and recessive. Set at most one."
        )
    codes = {"": 0} | {name: code for code, name in enumerate(EFFECT_TYPES)}
    codes |= {f"is_{name}": code for code, name in enumerate(EFFECT_TYPES)}
    declared_types = _encode_column(file, batch, "effect_type", codes, "additive, dominant or recessive")
    return np.maximum(is_dominant + np.uint8(2) * is_recessive, declared_types)


def _parse_complex_flags(file: ExternalFile, batch: Batch) -> Mask:
    return np.any([_parse_flags(file, batch, role) for role in COMPLEX_ROLES], axis=0)


def _parse_flags(file: ExternalFile, batch: Batch, role: str) -> Mask:
    codes = {"true": 1, "false": 0, "t": 1, "f": 0, "1": 1, "0": 0, "yes": 1, "no": 0}
    return _encode_column(file, batch, role, codes | dict.fromkeys(MISSING_TOKENS, 0), "true or false") == 1


def _encode_column(
    file: ExternalFile, batch: Batch, role: str, codes: dict[str, int], expected: str
) -> Integers:
    """Map each cell through `codes`, ignoring case. An absent column gives zeros."""
    if role not in batch:
        return np.zeros(count_rows(batch), np.uint8)
    encoded = batch[role].dictionary_encode()
    levels = encoded.dictionary.to_pylist()
    if invalid_levels := [level for level in levels if level.lower() not in codes]:
        raise InputError(
            f"{file.describe_column(role)}: '{invalid_levels[0][:60]}' is not valid. Expected {expected}."
        )
    return np.array([codes[level.lower()] for level in levels], np.uint8)[encoded.indices.to_numpy()]
