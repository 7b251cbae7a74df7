"""The observed values of one trait, and the risk sets of a survival trait."""

from dataclasses import dataclass, fields

import numpy as np

from prsflow.core.arrays import Floats, Integers, Mask
from prsflow.stats.outcome_families import OutcomeFamily


@dataclass(frozen=True)
class Outcome:
    """One value per sample: a measurement, 1 for a case, or 1 for an event at `time`. NaN is missing.

    A sample is at risk in (`entry`, `time`]. `competing` is 1 where follow-up ended in a competing event.
    """

    family: OutcomeFamily
    value: Floats
    time: Floats | None = None
    entry: Floats | None = None
    competing: Floats | None = None

    def _get_columns(self) -> dict[str, Floats]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}

    @property
    def observed_mask(self) -> Mask:
        return np.logical_and.reduce(np.isfinite(list(self._get_columns().values())))

    @property
    def case_count(self) -> int | None:
        """The cases or events, or None for a family without events."""
        return int(np.nansum(self.value)) if self.family.has_events else None

    def take(self, selection: Integers | Mask) -> Outcome:
        columns = {name: column[selection] for name, column in self._get_columns().items()}
        return Outcome(self.family, **columns)


TIME_TOLERANCE = float(np.sqrt(np.finfo(float).eps))


@dataclass(frozen=True)
class RiskSets:
    """Event times are indexed from 1 to `time_count`. A sample is at risk at those in (`entry`, `exit`].

    Each stratum has a separate range of indices. It starts with one that `is_origin`, and has no event.
    """

    entry: Integers
    exit: Integers
    is_origin: Mask

    @property
    def time_count(self) -> int:
        return len(self.is_origin) - 1


def build_risk_sets(outcome: Outcome, stratum_indices: Integers | None = None) -> RiskSets:
    """Return the risk sets of `outcome`. Without times there is a single set per stratum."""
    sample_count = len(outcome.value)
    entry_ranks: Integers = np.zeros(sample_count, np.int64)
    exit_ranks = entry_ranks + 1
    if outcome.time is not None and outcome.entry is not None:
        exit_ranks, entry_ranks = np.split(1 + _rank_times(np.concatenate([outcome.time, outcome.entry])), 2)
    elif outcome.time is not None:
        exit_ranks = 1 + _rank_times(outcome.time)
    stride = 2 * sample_count + 1
    origins = np.zeros(sample_count, np.int64) if stratum_indices is None else stratum_indices * stride
    event_mask = (outcome.value > 0) | (outcome.time is None)
    keys = np.union1d(origins, (origins + exit_ranks)[event_mask])
    entry, exit = (
        np.searchsorted(keys, origins + ranks, side="right") - 1 for ranks in (entry_ranks, exit_ranks)
    )
    return RiskSets(entry.astype(np.int32), exit.astype(np.int32), keys % stride == 0)


def _rank_times(times: Floats) -> Integers:
    """Return dense ranks. Times that differ only by rounding error are tied, as in R's survival package."""
    unique_times, inverse = np.unique(times, return_inverse=True)
    is_distinct = np.diff(unique_times) > TIME_TOLERANCE * np.abs(unique_times).mean()
    return np.concatenate([[0], np.cumsum(is_distinct)])[inverse]
