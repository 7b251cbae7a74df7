"""Write the result tables."""

from typing import TYPE_CHECKING, Self

from prsflow.config.output_paths import OutputPaths
from prsflow.config.study import Study
from prsflow.domain.result_schemas import SCHEMAS, Export, list_tables
from prsflow.steps.base import Job, StepParameters, StudyContext

if TYPE_CHECKING:
    import pandas as pd

    from prsflow.domain.results import ResultTables


class Parameters(StepParameters):
    study: Study

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        return cls(study=context.study)


def write_result_tables(study: Study, results: ResultTables) -> None:
    """Write the exact tables to individuals/tables/, and those with small cells suppressed to tables/."""
    from prsflow.io.tables.writing import write_table
    from prsflow.report.catalog_metrics import build_catalog_metrics
    from prsflow.report.disclosure import suppress_small_cells

    outputs = OutputPaths(study)
    exact_tables = _list_exports(results, min_cell_count=0)
    shared_results = suppress_small_cells(results, study)
    shared_tables = _list_exports(shared_results, study.min_cell_count)
    shared_tables["pgs_catalog"] = build_catalog_metrics(shared_results, study)
    for get_path, tables in ((outputs.get_exact_table, exact_tables), (outputs.get_table, shared_tables)):
        for name, table in tables.items():
            if len(table) or name in list_tables(Export.ALWAYS):
                write_table(table, get_path(name))
            else:
                get_path(name).unlink(missing_ok=True)


def _list_exports(results: ResultTables, min_cell_count: int) -> dict[str, pd.DataFrame]:
    tables = {
        name: results[name].reindex(columns=SCHEMAS[name].columns)
        for name in list_tables(Export.ALWAYS, Export.IF_NOT_EMPTY)
    }
    return tables | {"notes": results.render_notes(min_cell_count)}


def run(parameters: Parameters, job: Job) -> None:
    write_result_tables(parameters.study, job.load_results())
