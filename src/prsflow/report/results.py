"""Queries on a study's result tables, shared by the verdict, the figures and the page."""

import math
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from prsflow.config.study import Study
from prsflow.core.diagnostics import Level
from prsflow.core.files import to_file_name
from prsflow.domain.result_schemas import SCHEMAS
from prsflow.domain.results import ResultTables
from prsflow.domain.settings import TraitSettings
from prsflow.report.disclosure import get_group_column, suppress_small_cells
from prsflow.report.formatting import (
    TRANSFORM_NAMES,
    Estimate,
    format_count,
    format_list,
    format_name,
    format_plural,
)
from prsflow.stats.outcome_families import OutcomeFamily

# These figures are drawn from the `pooled_` twin of their table, which has no small cells.
POOLED_TABLES = (
    "quantiles",
    "calibration",
    "roc",
    "decision",
    "survival_curves",
    "baseline_calibration",
    "baseline_decision",
    "frozen_calibration",
    "frozen_decision",
)


@dataclass(frozen=True)
class StudyResults:
    """A study's result tables with its settings."""

    tables: ResultTables
    study: Study

    @staticmethod
    def from_exact_tables(tables: ResultTables, study: Study) -> StudyResults:
        """Apply disclosure control. Every output of the report package starts here."""
        return StudyResults(suppress_small_cells(tables, study), study)

    def get_table(self, name: str, **filters: object) -> pd.DataFrame:
        """Return the rows of table `name` whose columns equal `filters`. An absent table has no rows."""
        table = self.tables[name]
        if table.empty:
            return table
        masks = [(table[column] == value).to_numpy(dtype=bool) for column, value in filters.items()]
        return table[np.all(masks, axis=0)] if masks else table

    def get_rows(self, name: str, **filters: object) -> list[Any]:
        return to_records(self.get_table(name, **filters).reindex(columns=SCHEMAS[name].columns))

    def has_rows(self, name: str, **filters: object) -> bool:
        return not self.get_table(name, **filters).empty

    def render_diagnostics(self, level: Level, trait: str) -> dict[str, list[str]]:
        """Return each distinct text, with small counts suppressed, and the scores that it applies to."""
        scores_by_text: dict[str, list[str]] = {}
        for diagnostic in self.tables.diagnostics:
            if (diagnostic.level, diagnostic.trait) == (level, trait):
                text = diagnostic.render(self.study.min_cell_count)
                scores_by_text.setdefault(text, []).append(diagnostic.score)
        return {text: list(filter(None, dict.fromkeys(scores))) for text, scores in scores_by_text.items()}

    def has_diagnostic(self, code: str, trait: str = "", score: str = "") -> bool:
        """Return True if a diagnostic `code` applies to `trait` and `score`, or to all of them."""
        return any(
            diagnostic.code == code and diagnostic.trait in ("", trait) and diagnostic.score in ("", score)
            for diagnostic in self.tables.diagnostics
        )

    def get_diagnostic_fields(self, code: str, trait: str = "") -> dict[str, Any]:
        """Return the fields of the first diagnostic `code` of `trait`, or none if there is none."""
        matches = (note for note in self.tables.diagnostics if (note.code, note.trait) == (code, trait))
        return next((diagnostic.fields for diagnostic in matches), {})

    @cached_property
    def is_human(self) -> bool:
        return not self.has_rows("genome", is_human=False)

    @property
    def singular_noun(self) -> str:
        """The report's noun for one sample."""
        return "person" if self.is_human else "sample"

    @property
    def plural_noun(self) -> str:
        return "people" if self.is_human else "samples"

    @cached_property
    def traits(self) -> list[TraitResults]:
        return [TraitResults(self._filter_tables(trait), self.study, trait) for trait in self.study.traits]

    def _filter_tables(self, trait: str) -> ResultTables:
        tables = {
            name: self.get_table(name, trait=trait) if "trait" in table else table
            for name, table in self.tables.to_dict().items()
        }
        return ResultTables(*self.tables.diagnostics, **tables)

    @property
    def pc_count(self) -> int:
        """The number of PCs in the models, which is below `study.pc_count` if there are few variants."""
        return min(self.study.pc_count, len(self.get_table("pc_variance")))


@dataclass(frozen=True)
class TraitResults(StudyResults):
    """The results with every table filtered to the trait `name`. `score=None` means the headline score."""

    name: str

    @property
    def settings(self) -> TraitSettings:
        return self.study.traits[self.name]

    @property
    def family(self) -> OutcomeFamily:
        return self.settings.family

    @cached_property
    def is_matched(self) -> bool:
        return self.has_diagnostic("matched_sets", self.name)

    @property
    def is_headline_ratio(self) -> bool:
        return self.get_headline().metric == self.family.effect_metric

    @property
    def gwas_model(self) -> str:
        """`mixed` or `fixed`, or an empty string if the trait has no GWAS."""
        return "".join(row.model for row in self.get_rows("inflation")[:1])

    @property
    def baseline_name(self) -> str:
        """The column of existing risks, or the headline score if that is itself a risk."""
        return self.settings.baseline_risk or self.score

    @property
    def status_names(self) -> dict[str, str]:
        if self.family.has_time:
            return {"all": "All", "controls": "No event", "cases": "Event"}
        return {"all": "All", "controls": "Controls", "cases": "Cases"}

    @cached_property
    def strata_column(self) -> str | None:
        """The `strata` setting, or a covariate of many levels that the models condition on instead."""
        inferred = self.get_diagnostic_fields("covariate_as_strata", self.name).get("column")
        return self.settings.strata or self.study.strata or inferred

    def describe_design(self) -> list[str]:
        """Return phrases for the trait's strata, sampling weights and transformation."""
        phrases = []
        if strata := self.strata_column:
            phrases.append(
                f"within {'matched sets' if self.is_matched else 'strata'} of {format_name(strata)}"
            )

        if weights := self.settings.sample_weights or self.study.sample_weights:
            phrases.append(f"with the sampling weights {format_name(weights)}")
        if self.settings.transform in TRANSFORM_NAMES:
            phrases.append(f"on the {TRANSFORM_NAMES[self.settings.transform]} scale of the trait")
        return phrases

    @cached_property
    def transformed(self) -> TraitResults:
        """A skewed trait's metrics on its second scale. It has no scores if there is none."""
        table = self.get_table("transformed_metrics").drop(columns="transform")
        return TraitResults(ResultTables(metrics=table), self.study, self.name)

    @property
    def transform_name(self) -> str:
        """The name of the scale of `transformed`."""
        return TRANSFORM_NAMES[self.get_table("transformed_metrics")["transform"].iloc[0]]

    @cached_property
    def characteristics(self) -> dict[tuple[str, str], dict[str, Any]]:
        """The rows of `characteristics` by variable and level, then by status."""
        cells: dict[tuple[str, str], dict[str, Any]] = {}
        for row in self.get_rows("characteristics"):
            cells.setdefault((row.variable, row.level), {})[row.status] = row
        return cells

    @cached_property
    def frozen_scores(self) -> list[str]:
        """The scores that come with a stored model's predictions."""
        return list(dict.fromkeys(score for score, _, _, model in self._metrics if model == "frozen"))

    @cached_property
    def group_calibration_figures(self) -> dict[str, str]:
        """The grouping column of each figure of calibration within groups, by figure name."""
        groups = self.get_table("group_calibration", score=self.score).dropna(subset="observed")["group"]
        columns = dict.fromkeys(get_group_column(group, self.study.groups) for group in groups)
        return {f"calibration_by_{to_file_name(column)}": column for column in columns}

    @cached_property
    def interaction_figures(self) -> dict[str, str]:
        """The covariate of each interaction figure, by figure name."""
        covariates = self.get_table("interaction_curves", score=self.score)["covariate"].unique()
        return {f"interaction_{to_file_name(covariate)}": covariate for covariate in covariates}

    @cached_property
    def _metrics(self) -> dict[tuple[str, str, str, str], Any]:
        return {(row.score, row.group, row.metric, row.model): row for row in self.get_rows("metrics")}

    @cached_property
    def scores(self) -> list[str]:
        return list(dict.fromkeys(score for score, *_ in self._metrics))

    @cached_property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(group for _, group, *_ in self._metrics if group != "all"))

    @property
    def score(self) -> str:
        """The headline score, which the settings determine independently of the target outcomes."""
        return self.scores[0] if self.scores else ""

    def get_estimate(
        self,
        metric: str,
        model: str,
        score: str | None = None,
        group: str = "all",
        *,
        as_fitted: bool = False,
    ) -> Estimate:
        """Return the optimism-corrected metric, or the apparent one if there is none or `as_fitted`."""
        for name in [metric] if as_fitted else [f"{metric}_corrected", metric]:
            if row := self._metrics.get((score or self.score, group, name, model)):
                return Estimate(row.estimate, row.ci_low, row.ci_high, name, model, row.ci_method)
        return Estimate(metric=metric, model=model)

    def get_headline(self, score: str | None = None, group: str = "all") -> Estimate:
        metric, model = self.family.get_headline_metric(self.settings.prevalence is not None, self.is_matched)
        return self.get_estimate(metric, model, score, group)

    def get_effect(self, score: str | None = None, group: str = "all") -> Estimate:
        return self.get_estimate(self.family.effect_metric, "full", score, group)

    def get_discrimination(self, model: str, score: str | None = None, group: str = "all") -> Estimate:
        return self.get_estimate(self.family.discrimination_metric, model, score, group)

    @property
    def overall_model(self) -> str:
        """The model whose discrimination is quoted. Fitting would flip the sign of a lone reversed score."""
        return "full" if self.describe_covariates() else "score"

    @property
    def overall_label(self) -> str:
        suffix = " of score + covariates" if self.describe_covariates() else ""
        return self.get_discrimination(self.overall_model).label + suffix

    def get_gain(self, score: str | None = None, group: str = "all") -> Estimate:
        """Return the gain over the covariates: the headline metric, unless that is a ratio."""
        if self.is_headline_ratio:
            return self.get_discrimination("incremental", score, group)
        return self.get_headline(score, group)

    def get_neg_log10_p(self, score: str | None = None) -> float:
        row = self._metrics.get((score or self.score, "all", "effect_neg_log10_p", "full"))
        return row.estimate if row else math.nan

    @property
    def null_effect(self) -> float:
        """The effect per SD under the null hypothesis."""
        return 1.0 if self.family.has_events else 0.0

    @property
    def null_headline(self) -> float:
        """The headline metric under the null hypothesis."""
        return 1.0 if self.is_headline_ratio else 0.0

    @cached_property
    def _sizes(self) -> dict[str, tuple[float, float]]:
        rows = reversed(self._metrics.values())  # So that the first row of each group takes precedence.
        return {row.group: (row.n, row.n_cases) for row in rows}

    def get_size(self, group: str = "all") -> tuple[float, float]:
        """Return the sample count and the case count of `group`."""
        return self._sizes.get(group, (math.nan, math.nan))

    def describe_sample(self) -> str:
        """Return text such as '2,000 people (400 cases)', without the counts that are suppressed."""
        sample_count, case_count = self.get_size()
        if math.isnan(sample_count):
            return f"fewer than {self.study.min_cell_count} {self.plural_noun}"
        cases = "" if math.isnan(case_count) else f" ({format_count(case_count)} {self.family.case_noun})"
        return f"{format_count(sample_count)} {self.plural_noun}{cases}"

    def format_group(self, group: str) -> str:
        """Format `column=level` as `column: level`. Either may itself contain an equals sign."""
        column = get_group_column(group, self.study.groups)
        return f"{column}: {group[len(column) + 1 :]}"

    def get_plot_data(self, figure: str, **filters: object) -> pd.DataFrame:
        """Return the rows for `figure`, from the pooled table if it has one."""
        name = f"pooled_{figure}" if figure in POOLED_TABLES else figure
        return self.get_table(name, score=self.get_plotted_score(figure), **filters)

    def get_plotted_score(self, figure: str) -> str:
        """Return the headline score or, for a stored model's figures, the first score that has one."""
        return self.frozen_scores[0] if figure.startswith("frozen") and self.frozen_scores else self.score

    @property
    def plotted_statuses(self) -> list[str]:
        """The series of the score histogram: controls and cases if both have rows, else all samples."""
        statuses = ["controls", "cases"]
        has_both = all(self.has_rows("distributions", score=self.score, status=status) for status in statuses)
        return statuses if has_both else ["all"]

    def describe_covariates(self, max_items: int = 6) -> str:
        """Return text such as 'age, sex and 10 PCs', or an empty string if there are none."""
        names = [name for name in self.study.get_covariates(self.name) if name != self.strata_column]
        if len(names) > max_items:
            names = [*names[: max_items - 2], f"{len(names) - max_items + 2} other covariates"]
        pcs = [format_plural(self.pc_count, "PC")] if self.pc_count else []
        return format_list([*names, *pcs], max_items + 1)

    def get_comparisons(self, metric: str, model: str) -> list[Any]:
        """Return the headline score's comparisons: by DeLong's test if it applies, else by the bootstrap."""
        rows = self.get_rows("comparisons", group="all", score_a=self.score, metric=metric, model=model)
        return [row for row in rows if row.test == "delong"] or rows

    @cached_property
    def differences(self) -> list[Any]:
        return self.get_comparisons(self.get_gain().metric.removesuffix("_corrected"), "incremental")


def to_records(table: pd.DataFrame) -> list[Any]:
    """Return the rows as namespaces, with None and `pd.NA` replaced by NaN."""
    names = list(table.columns)
    columns = [
        [math.nan if cell is None or cell is pd.NA else cell for cell in table[name].tolist()]
        for name in names
    ]
    return [SimpleNamespace(**dict(zip(names, cells, strict=True))) for cells in zip(*columns, strict=True)]
