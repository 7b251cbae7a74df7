"""The stored coding of a model's covariates, and its application to the text columns of new samples."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict

from prsflow.core.arrays import Floats
from prsflow.core.errors import InputError
from prsflow.io.tables.cells import MISSING_TOKENS, parse_numbers, to_string_array
from prsflow.io.tables.text import normalize_column_name


class Record(BaseModel):
    """A value that is stored as JSON, and validated when it is loaded."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class CovariateCoding(Record):
    """A factor has an indicator for each of `levels` after the first. A number is (x - mean) / sd.

    A number beyond `limit` SDs is out of range. `is_closed` means that a factor has no other level.
    """

    name: str
    levels: list[str] = []
    is_closed: bool = False
    mean: float = 0
    sd: float = 1
    limit: float = 0

    @classmethod
    def fit(cls, name: str, values: np.ndarray, min_count: int) -> Self | None:
        """Return None for a constant. Levels of under `min_count` samples are not stored."""
        if values.dtype.kind == "f" and len(np.unique(values)) > 2:
            mean, sd = values.mean(), values.std()
            limit = 2 ** np.ceil(np.log2(max(np.abs(values - mean).max() / sd, 4) * 1.5))
            return cls(name=name, mean=mean, sd=sd, limit=limit)
        counts = pd.Series(_to_labels(values)).value_counts().drop("", errors="ignore")
        levels = counts.index[counts >= min_count].tolist()
        return cls(name=name, levels=levels, is_closed=len(counts) == 2) if len(levels) > 1 else None

    @property
    def column_count(self) -> int:
        return len(self.levels) - 1 if self.levels else 1

    def encode(self, values: np.ndarray) -> Floats:
        """Return [samples, columns], NaN for a missing value or a level that is not stored."""
        if not self.levels:
            return ((values - self.mean) / self.sd)[:, None]
        labels = _to_labels(values)
        codes = {level.casefold(): code for code, level in enumerate(self.levels)}
        codes = {
            label: self.levels.index(label) if label in self.levels else codes.get(label.casefold(), -1)
            for label in set(labels)
        }
        if self.is_closed and (
            unknown := sorted(label for label, code in codes.items() if label and code < 0)
        ):
            raise InputError(
                f"The covariate '{self.name}' has the value '{unknown[0]}', but the model codes it as "
                f"'{self.levels[0]}' or '{self.levels[1]}'. Recode it in the sample table."
            )
        indices = np.array([codes[label] for label in labels], int)[:, None]
        return np.where(indices < 0, np.nan, indices == np.arange(1, len(self.levels)))


def _to_labels(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "f":
        return values
    levels, codes = np.unique(values, return_inverse=True)
    return np.array(["" if np.isnan(level) else f"{level:.15g}" for level in levels], object)[codes]


@dataclass(frozen=True)
class CovariateTable:
    """The text columns of new samples, by normalised name."""

    columns: dict[str, pd.Series]
    sample_count: int

    def read_values(self, name: str, is_factor: bool) -> np.ndarray:
        """Return the column `name`, or else the term of that name, such as `age^2` or `age*site=B`."""
        if (cells := self._get_cells(name)) is not None:
            if is_factor:
                return cells.str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True).to_numpy(object)
            return parse_numbers(to_string_array(cells.tolist()), f"The covariate '{name}'")
        if "*" in name:
            return np.prod([self.read_values(operand, False) for operand in name.split("*")], axis=0)
        column, _, exponent = name.rpartition("^")
        if column and exponent.isdigit():
            return self.read_values(column, False) ** int(exponent)
        column, _, level = name.partition("=")
        if level and self._get_cells(column) is not None:
            labels = self.read_values(column, True)
            return np.where(labels == "", np.nan, labels == level)
        return np.full(self.sample_count, np.nan)

    def _get_cells(self, name: str) -> pd.Series | None:
        if (cells := self.columns.get(normalize_column_name(name))) is None:
            return None
        cells = cells.fillna("").astype(str).str.strip()
        return cells.mask(cells.str.lower().isin([*MISSING_TOKENS, "-9"]), "")
