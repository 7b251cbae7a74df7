"""`prsflow predict`: apply a study's model.zip to new samples."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from prsflow.api.model import Model
from prsflow.cli.score import validate_output, write_output
from prsflow.core.diagnostics import print_messages
from prsflow.prediction.model import StoredModel, read_model


def predict_samples(
    model: Path, output: Path, report: Path | None, overwrite: bool, *, threads: int, **arguments: Any
) -> None:
    """Write the table to `output`, and a page per sample to `report`. `arguments` are for `Model.predict`."""
    validate_output("--output", output)
    if report:
        from prsflow.report.sample_page import validate_page_directory

        validate_page_directory(report, overwrite)
    stored = read_model(model)
    table = Model(stored).predict(threads=threads, **arguments)
    write_output(table, output, threads)
    for score in stored.scores:
        if score.outcome:
            labels = table.loc[(table["trait"] == score.trait) & (table["score"] == score.name), "covariates"]
            usage = ", ".join(
                f"{label} for {count:,}" for label, count in labels[labels != ""].value_counts().items()
            )
            names = ", ".join(score.outcome.covariate_names)
            covariates = f" Covariates ({names}): {usage}." if names and usage else ""
            print_messages(f"Note ({score.trait}, {score.name}): {score.outcome.description}{covariates}")
    if report:
        _write_pages(report, table, stored, overwrite)
    sample_count = len(table) // len(stored.scores)
    print_messages(f"Wrote the predictions of {sample_count:,} sample{'s' * (sample_count != 1)} to {output}")


def _write_pages(directory: Path, table: pd.DataFrame, model: StoredModel, overwrite: bool) -> None:
    """Each page shows every trait's headline score."""
    from prsflow.report.sample_page import ScoreSummary, write_sample_pages
    from prsflow.stats.outcome_families import QUANTITATIVE, get_family

    summaries: dict[str, ScoreSummary] = {}
    for score in model.scores:
        outcome = score.outcome
        summary = ScoreSummary(
            score.trait,
            score.name,
            get_family(outcome.family) if outcome else QUANTITATIVE,
            outcome.average if outcome else np.nan,
            (outcome and outcome.horizon) or np.nan,
            pd.DataFrame(score.metrics).fillna(np.nan).infer_objects(),
            [outcome.description, *score.limits] if outcome else score.limits,
        )
        summaries.setdefault(score.trait, summary)
    write_sample_pages(directory, table, list(summaries.values()), overwrite)
