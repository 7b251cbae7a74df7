"""Parse a trait's columns into an `Outcome`, with one parser per outcome family. Times may be dates."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from prsflow.core.arrays import Floats, Mask
from prsflow.core.diagnostics import SampleCount, create_info, create_warning
from prsflow.core.errors import InputError
from prsflow.domain.results import ValidationReport
from prsflow.domain.settings import TraitSettings
from prsflow.io.phenotypes.columns import TextColumn, parse_measurements, parse_status
from prsflow.io.tables.cells import MISSING_NUMBER_TOKENS, mask_missing, match_pattern
from prsflow.stats.outcomes import Outcome

ExclusionMasks = dict[str, Mask]
Columns = Mapping[str, TextColumn]

DATE_PATTERN = (
    r"^(\d{1,4}[-/.] ?\d\d?[-/.] ?(\d\d?|\d{4})([ T]|$)"
    r"|\d{1,4}[-/. ]*[A-Za-z]{3,9}[-/., ]*\d{2,4}\b|[A-Za-z]{3,9}\.? \d\d?,? \d{4})"
)
COMPACT_DATE_PATTERN = r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\.0)?$"
# Excel counts days from 1899-12-30. These are the years 1995 to 2050; as an age in days, over 95 years.
EXCEL_SERIAL_RANGE = (34_700, 55_000)
DATE_FORMATS = (
    *("%Y %m %d", "%Y %b %d", "%Y%m%d"),
    *(
        f"{day_month} {year}"
        for year in ("%Y", "%y")
        for day_month in ("%d %m", "%m %d", "%d %b", "%d %B", "%b %d", "%B %d")
    ),
)
# UK Biobank's codes for an unknown date, and the usual defaults of databases.
PLACEHOLDER_DATES = (
    "1899-12-30",
    "1900-01-01",
    "1901-01-01",
    "1902-02-02",
    "1903-03-03",
    "1909-09-09",
    "2037-07-07",
)


def parse_outcome(
    name: str, trait: TraitSettings, columns: Columns, report: ValidationReport
) -> tuple[Outcome, ExclusionMasks]:
    """Return the outcome and, by reason, the samples whose recorded outcome is excluded and set to NaN."""
    parse = trait.family.select(
        quantitative=_parse_quantitative, binary=_parse_binary, survival=_parse_survival
    )
    return parse(name, trait, columns, report)


def _parse_quantitative(
    name: str, trait: TraitSettings, columns: Columns, report: ValidationReport
) -> tuple[Outcome, ExclusionMasks]:
    column = columns[trait.column or name]
    values = parse_measurements(column, report)
    observed_values = values[~np.isnan(values)]
    minimum, maximum = observed_values.min(), observed_values.max()
    if minimum == maximum:
        raise InputError(f"{column.location} is {minimum:g} for every sample. A trait must vary.")
    if trait.transform == "log" and minimum <= 0:
        raise InputError(
            f"{column.location} has values that are not positive (minimum {minimum:g}), so "
            f"`traits.{name}.transform` cannot be log. Use `inverse_normal`, or add a constant to the column."
        )
    if ((observed_values == minimum) | (observed_values == maximum)).all():
        template = "'{column}' has only two values. If they are cases and controls, use `type: binary`."
        report.add_diagnostic(create_warning("two_valued_trait", template, trait=name, column=column.name))
    return Outcome(trait.family, values), {}


def _parse_binary(
    name: str, trait: TraitSettings, columns: Columns, report: ValidationReport
) -> tuple[Outcome, ExclusionMasks]:
    column = columns[trait.column or name]
    hint = "If 0 means missing, as in PLINK, write NA for it. For a measurement, use `type: quantitative`."
    status, case_label = parse_status(column, hint)
    case_count, control_count = SampleCount((status == 1).sum()), SampleCount((status == 0).sum())
    if not case_count or not control_count:
        raise InputError(
            f"{column.location} has the same value for every sample, but cases and controls are required. "
            "An empty cell is missing: write 0 for a control."
        )
    create, code = create_info, "case_coding"
    template = (
        "In '{column}', {case_value} is read as a case: {case_count:,} cases and {control_count:,} controls."
    )
    # Questionnaires write 1 for yes and 2 for no, the reverse of PLINK.
    if case_label == "2" and case_count > 1.5 * control_count:
        create, code = create_warning, "case_coding_reversed"
        template += " Cases outnumber controls: if 1 means yes, recode the column as 0/1."
    report.add_diagnostic(
        create(
            code,
            template,
            trait=name,
            column=column.name,
            case_value=case_label,
            case_count=case_count,
            control_count=control_count,
        )
    )
    return Outcome(trait.family, status), {}


def _parse_survival(
    name: str, trait: TraitSettings, columns: Columns, report: ValidationReport
) -> tuple[Outcome, ExclusionMasks]:
    assert trait.time
    time, entry = _parse_follow_up(name, columns[trait.time], columns.get(trait.entry or ""), report)
    event = _parse_events(name, columns[trait.column or name], time, report)
    competing = (
        _parse_competing_events(name, columns[trait.competing], event, report) if trait.competing else None
    )
    prevalent_mask = (time < 0) | (time < entry) if entry is not None else time < 0
    prevalent_mask &= ~np.isnan(event)
    if prevalent_mask.any() and not trait.exclude_prevalent:
        entry_clause = f" or before '{trait.entry}'" if trait.entry else ""
        raise InputError(
            f"{columns[trait.time].location}: {prevalent_mask.sum():,} times are negative{entry_clause}, "
            f"such as {time[prevalent_mask][0]:g}. If these are prevalent cases, exclude them with "
            f"`exclude_prevalent: true` under `traits.{name}`. Otherwise correct the times."
        )
    exclusions = {"diagnosed before entry": prevalent_mask}
    if entry is not None:
        exclusions["no follow-up after entry"] = (time == entry) & ~prevalent_mask & ~np.isnan(event)
    event[np.any(list(exclusions.values()), axis=0)] = np.nan
    return Outcome(trait.family, event, time, entry, competing), exclusions


def _parse_follow_up(
    name: str, time_column: TextColumn, entry_column: TextColumn | None, report: ValidationReport
) -> tuple[Floats, Floats | None]:
    """Return the exit and entry times. For dates, the time is in days since entry, and the entry is None."""
    columns = [time_column, entry_column] if entry_column else [time_column]
    date_columns = list(filter(is_date_column, columns))
    if len(date_columns) == 1:
        raise InputError(
            f"{date_columns[0].location} holds dates, so `time` and `entry` under `traits.{name}` must both "
            "be columns of dates: the end and the start of follow-up."
        )
    if date_columns:
        time, entry = parse_dates(date_columns)
    else:
        time = parse_measurements(_strip_day_unit(time_column), report, allow_negative=True)
        if entry_column is None:
            return time, None
        entry = parse_measurements(_strip_day_unit(entry_column), report)
        if not is_excel_serial(entry):
            return time, entry
    template = (
        "'{entry}' and '{time}' are read as dates. Follow-up and `horizon` are in days since '{entry}'."
    )
    report.add_diagnostic(
        create_info("follow_up_dates", template, trait=name, time=columns[0].name, entry=columns[1].name)
    )
    return time - entry, None


def _strip_day_unit(column: TextColumn) -> TextColumn:
    """Read a duration as pandas and R write it, such as `313 days`, if every cell has that unit."""
    pattern = r" days?( 00:00:00)?$"
    cells = pc.if_else(pc.equal(column.cells, "NA days"), None, column.cells)
    if not pc.all(pc.match_substring_regex(cells, pattern)).as_py():
        return column
    return replace(column, cells=pc.replace_substring_regex(cells, pattern, ""))


def _parse_events(name: str, column: TextColumn, time: Floats, report: ValidationReport) -> Floats:
    hint = "If one value is a competing event, move it to a separate 0/1 column and name that as `competing`."
    event, event_label = parse_status(column, hint)
    event_count, censored_count = SampleCount((event == 1).sum()), SampleCount((event == 0).sum())
    if not event_count:
        raise InputError(f"{column.location} has no events. Write 1 where `time` is the time of an event.")
    if not censored_count and (np.isnan(event) & ~np.isnan(time)).any():
        raise InputError(
            f"{column.location} has only events and empty cells, and an empty cell is missing. "
            "Write 0 for a censored sample."
        )
    create = create_info if censored_count else create_warning
    template = (
        "In '{column}', {event_value} is read as an event: "
        "{event_count:,} events and {censored_count:,} censored."
    )
    report.add_diagnostic(
        create(
            "event_coding",
            template,
            trait=name,
            column=column.name,
            event_value=event_label,
            event_count=event_count,
            censored_count=censored_count,
        )
    )
    return event


def _parse_competing_events(name: str, column: TextColumn, event: Floats, report: ValidationReport) -> Floats:
    competing, event_label = parse_status(column, "Use it for competing events only.")
    if not (competing == 0).any():
        raise InputError(
            f"{column.location} marks a competing event for every sample with a value, and an empty cell is "
            "missing. Write 1 where follow-up ended in a competing event, and 0 otherwise."
        )
    conflict_count = SampleCount(((competing == 1) & (event == 1)).sum())
    competing[event == 1] = 0
    template = "In '{column}', {event_value} is read as a competing event: {event_count:,} samples."
    report.add_diagnostic(
        create_info(
            "competing_event_coding",
            template,
            trait=name,
            column=column.name,
            event_value=event_label,
            event_count=SampleCount(np.nansum(competing)),
        )
    )
    if conflict_count:
        template = (
            "{sample_count:,} samples have both the event and a competing event. The event takes precedence."
        )
        report.add_diagnostic(
            create_warning("event_and_competing_event", template, trait=name, sample_count=conflict_count)
        )
    return competing


def is_date_column(column: TextColumn) -> bool:
    cells = pc.unique(mask_missing(column.cells, MISSING_NUMBER_TOKENS)).drop_null()[:1000]
    if not cells:
        return False
    return bool(
        match_pattern(cells, DATE_PATTERN).mean() > 0.5
        or match_pattern(cells, COMPACT_DATE_PATTERN).mean() > 0.9
    )


def is_excel_serial(values: Floats) -> bool:
    """Return True if `values` are dates that a spreadsheet saved as day numbers."""
    return bool(EXCEL_SERIAL_RANGE[0] <= np.nanmin(values) and np.nanmax(values) <= EXCEL_SERIAL_RANGE[1])


def parse_dates(columns: Sequence[TextColumn]) -> list[Floats]:
    """Return each column as days since 1970. A column that fits several formats takes that of the others."""
    candidates = [_parse_all_formats(column) for column in columns]
    shared_formats = set(DATE_FORMATS).intersection(*candidates)
    results = []
    for column, days_by_format in zip(columns, candidates, strict=True):
        days, *alternatives = [days_by_format[key] for key in sorted(shared_formats or days_by_format)]
        for alternative in alternatives:
            if len(indices := np.flatnonzero(np.abs(days - alternative) > 0)):
                raise InputError(
                    f"{column.location}: '{column.cells[int(indices[0])]}' is ambiguous, and no date shows "
                    "whether the day or the month is first. Write the dates as YYYY-MM-DD."
                )
        results.append(days)
    return results


def _parse_all_formats(column: TextColumn) -> dict[str, Floats]:
    """Return the days since 1970 under each of the `DATE_FORMATS` that every cell fits."""
    encoded = mask_missing(column.cells, (*MISSING_NUMBER_TOKENS, "nat")).dictionary_encode()
    texts = _normalize_dates(encoded.dictionary).to_pandas()
    dates_by_format = {key: pd.to_datetime(texts, format=key, errors="coerce") for key in DATE_FORMATS}
    best_format = max(DATE_FORMATS, key=lambda key: dates_by_format[key].count())
    dates = dates_by_format[best_format]
    defects = {
        "is not a date in the format of the others": dates.isna(),
        "is a placeholder date": dates.isin(pd.to_datetime(PLACEHOLDER_DATES))
        | ~dates.dt.year.between(1850, 2098),
        "has an ambiguous century": (dates.dt.year > datetime.date.today().year) & ("%y" in best_format),
    }
    for defect, defect_mask in defects.items():
        if defect_mask.any():
            raise InputError(
                f"{column.location}: '{encoded.dictionary[int(defect_mask.argmax())]}' {defect}. Write the "
                "dates as YYYY-MM-DD, and list any code for a missing date under `missing_values`."
            )
    indices = encoded.indices.fill_null(-1).to_numpy()
    return {
        key: np.append((dates - pd.Timestamp(0)).dt.days, np.nan)[indices]
        for key, dates in dates_by_format.items()
        if dates.notna().all()
    }


def _normalize_dates(cells: pa.Array) -> pa.Array:
    """Remove the time of day, and separate the day, the month and the year by single spaces."""
    for pattern, replacement in (
        (r"[T :]\d\d?:\d\d.*$", ""),
        (r"^(\d{8})\.0$", r"\1"),
        (r"(\d)([A-Za-z]+)(\d)", r"\1 \2 \3"),
        (r"[-/., ]+", " "),
    ):
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return pc.utf8_trim_whitespace(cells)
