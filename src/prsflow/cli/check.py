"""`prsflow check`: all errors in a config and its inputs at once."""

from pathlib import Path

from prsflow.config.loading import parse_study, read_config
from prsflow.config.ownership import identify_workflow, validate_owner
from prsflow.config.validation import check_study
from prsflow.core.diagnostics import format_diagnostics
from prsflow.domain.results import ValidationReport


def check_config(path: Path) -> None:
    study, report = parse_study(read_config(path), str(path)), ValidationReport()
    with report.collect_errors():
        study = study.download_inputs()
        report.add_tables(check_study(study))
    with report.collect_errors():
        validate_owner(study, identify_workflow(study, [path]))
    report.raise_errors()
    print(
        *format_diagnostics(report.tables.diagnostics), f"No problem found in {path} or its inputs.", sep="\n"
    )
