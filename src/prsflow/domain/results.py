"""What a step reports: declared tables, diagnostics, and the errors found in its inputs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import pandas as pd

from prsflow.core.diagnostics import Diagnostic
from prsflow.core.errors import InputError, suggest_name
from prsflow.domain.result_schemas import SCHEMAS


def _get_columns(name: str) -> tuple[str, ...]:
    if name not in SCHEMAS:
        raise KeyError(f"No result table '{name}' is declared.{suggest_name(name, SCHEMAS)}")
    return SCHEMAS[name].columns


class ResultTables:
    """Tables by name, and diagnostics. A name or a column that `SCHEMAS` does not declare is an error.

    A table may lack its label columns, such as `trait`, until `with_labels` adds them.
    """

    def __init__(self, *diagnostics: Diagnostic, **tables: pd.DataFrame) -> None:
        for name, table in tables.items():
            if undeclared := set(table.columns).difference(_get_columns(name)):
                raise KeyError(f"The result table '{name}' does not declare {sorted(undeclared)}.")
        self.diagnostics, self._tables = diagnostics, tables

    def __getitem__(self, name: str) -> pd.DataFrame:
        """Return the table, which has no rows if no step produced it."""
        columns = _get_columns(name)
        return self._tables[name] if name in self._tables else pd.DataFrame(columns=list(columns))

    def __contains__(self, name: str) -> bool:
        _get_columns(name)
        return name in self._tables

    def to_dict(self) -> dict[str, pd.DataFrame]:
        return dict(self._tables)

    def with_labels(self, **labels: str) -> ResultTables:
        """Set constant columns, such as `trait`, as the first of every table, and on every diagnostic."""
        subject: dict[str, Any] = {key: labels[key] for key in ("trait", "score") if key in labels}
        return ResultTables(
            *(replace(diagnostic, **subject) for diagnostic in self.diagnostics),
            **{
                name: table.assign(**labels)[list(dict.fromkeys([*labels, *table.columns]))]
                for name, table in self._tables.items()
            },
        )

    def render_notes(self, min_cell_count: int = 0) -> pd.DataFrame:
        """Return the diagnostics as the `notes` table."""
        rows = [
            (note.level, note.trait, note.score, note.render(min_cell_count)) for note in self.diagnostics
        ]
        return pd.DataFrame(rows, columns=["level", "trait", "score", "text"])


def concat_tables(parts: Iterable[ResultTables | Diagnostic | None]) -> ResultTables:
    """Concatenate, in order, the diagnostics and the tables of the same name."""
    diagnostics: list[Diagnostic] = []
    tables_by_name = defaultdict(list)
    for part in parts:
        if isinstance(part, Diagnostic):
            diagnostics.append(part)
        elif part is not None:
            diagnostics += part.diagnostics
            for name, table in part.to_dict().items():
                tables_by_name[name].append(table)
    return ResultTables(
        *diagnostics,
        **{
            name: pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)
            for name, tables in tables_by_name.items()
        },
    )


def record_exclusion(
    what: Literal["people", "variants"],
    step: str,
    excluded_count: int,
    remaining_count: int,
    *,
    trait: str = "",
    score: str = "",
) -> ResultTables:
    """Return one row of the `flow` table, which accounts for every excluded sample and variant."""
    row = (what, trait, score, step, int(excluded_count), int(remaining_count))
    return ResultTables(flow=pd.DataFrame([row], columns=list(_get_columns("flow"))))


@dataclass
class ValidationReport:
    """Collects errors and diagnostics while inputs are read, so that all are reported at once."""

    errors: list[str] = field(default_factory=list)
    _parts: list[ResultTables | Diagnostic] = field(default_factory=list)

    @property
    def tables(self) -> ResultTables:
        return concat_tables(self._parts)

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record an `InputError`, and continue after the block."""
        try:
            yield
        except InputError as error:
            self.errors.extend(error.args)

    def add_diagnostic(self, diagnostic: Diagnostic) -> None:
        """Add `diagnostic` unless an equal one was added."""
        if diagnostic not in self._parts:
            self._parts.append(diagnostic)

    def add_tables(self, tables: ResultTables) -> None:
        self._parts.append(tables)

    def raise_errors(self) -> None:
        if self.errors:
            raise InputError(*dict.fromkeys(self.errors))
