"""A one-page summary of each sample's predictions, for `prsflow predict --report`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import NormalDist

import pandas as pd

from prsflow import __version__
from prsflow.core.errors import InputError
from prsflow.core.files import to_file_name, write_text
from prsflow.report.formatting import Estimate
from prsflow.report.page import render_template
from prsflow.report.results import to_records
from prsflow.stats.outcome_families import OutcomeFamily

_MAX_Z = 3.5  # The half-width of the plotted distribution, in SDs.
_OPTIONAL_COLUMNS = ("reason", "covariates", "genetic_ancestry")


@dataclass(frozen=True)
class ScoreSummary:
    """What a page says of a score, whatever the sample.

    `average` is the reference samples' mean risk or trait value, `horizon` is NaN unless the trait is
    survival, `metrics` holds the score's rows of the metrics table, and `limits` are sentences to append.
    """

    trait: str
    score: str
    family: OutcomeFamily
    average: float
    horizon: float
    metrics: pd.DataFrame
    limits: Sequence[str] = ()

    @cached_property
    def accuracy(self) -> list[tuple[Estimate, float]]:
        """The effect per SD and the gain over the covariates, each with its sample count."""
        rows = {(row.metric, row.model): row for row in to_records(self.metrics) if row.group == "all"}
        gain_metric = self.family.discrimination_metric
        gain = rows.get((f"{gain_metric}_corrected", "incremental")) or rows.get((gain_metric, "incremental"))
        return [
            (Estimate(row.estimate, row.ci_low, row.ci_high, row.metric, row.model), row.n)
            for row in (rows.get((self.family.effect_metric, "full")), gain)
            if row and math.isfinite(row.estimate)
        ]


def validate_page_directory(directory: Path, overwrite: bool = False) -> None:
    if directory.exists() and not directory.is_dir():
        raise InputError(f"The report directory {directory} is a file. Name a new or empty directory.")
    if directory.exists() and any(directory.iterdir()) and not overwrite:
        raise InputError(
            f"The report directory {directory} is not empty. Name a new or empty directory, or pass "
            "--overwrite to replace the pages of the same samples."
        )


def write_sample_pages(
    directory: Path, predictions: pd.DataFrame, summaries: Sequence[ScoreSummary], overwrite: bool = False
) -> None:
    """Write `<IID>.html` for each sample of `predictions`, with a section per entry of `summaries`."""
    validate_page_directory(directory, overwrite)
    texts = predictions.reindex(columns=list(_OPTIONAL_COLUMNS)).astype(object).fillna("")
    rows = {(row.IID, row.trait, row.score): row for row in to_records(predictions.assign(**texts))}
    for sample_id in dict.fromkeys(predictions["IID"]):
        keys = [(sample_id, summary.trait, summary.score) for summary in summaries]
        page = render_template(
            "sample.html",
            sample_id=sample_id,
            sections=[
                (summary, rows[key]) for summary, key in zip(summaries, keys, strict=True) if key in rows
            ],
            trace_density=_trace_density,
            version=__version__,
        )
        write_text(directory / f"{to_file_name(str(sample_id))}.html", page)


def _trace_density(percentile: float = 100) -> list[tuple[float, float]]:
    """Return the normal density up to `percentile`, as (x, y) in an SVG view box of 400 by 100."""
    z = NormalDist().inv_cdf(min(max(percentile / 100, 1e-9), 1 - 1e-9))
    end = min(max(z, -_MAX_Z), _MAX_Z)
    values = (-_MAX_Z + (end + _MAX_Z) * step / 60 for step in range(61))
    return [(round(200 + 200 * z / _MAX_Z, 1), round(100 - 85 * math.exp(-z * z / 2), 1)) for z in values]
