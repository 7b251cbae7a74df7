"""Build a `PhenotypeTable` from the sample tables, and validate each trait's model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from prsflow.core.arrays import Mask
from prsflow.core.diagnostics import SampleCount, create_warning
from prsflow.core.errors import InputError
from prsflow.domain.results import ResultTables, ValidationReport, record_exclusion
from prsflow.domain.settings import PhenotypeSettings
from prsflow.io.phenotypes.columns import (
    TextColumn,
    apply_missing_values,
    parse_baseline_risk,
    parse_sample_weights,
    parse_score,
    parse_sets,
)
from prsflow.io.phenotypes.covariates import (
    Covariate,
    expand_term,
    get_observed_mask,
    parse_covariate,
    parse_group,
    parse_strata,
    parse_term,
)
from prsflow.io.phenotypes.files import (
    SampleFile,
    convert_frame,
    flatten_frame,
    get_required_columns,
    read_sample_files,
)
from prsflow.io.phenotypes.joining import SampleIndex, build_sample_index
from prsflow.io.phenotypes.outcomes import parse_outcome
from prsflow.io.phenotypes.table import PhenotypeTable
from prsflow.io.phenotypes.validation import (
    move_sparse_factors_to_strata,
    validate_group_prevalence,
    validate_id_references,
    validate_interactions,
    validate_model,
    validate_roles,
)
from prsflow.io.tables.text import normalize_column_name


def read_phenotypes(settings: PhenotypeSettings, genotyped_samples: pd.DataFrame | None) -> PhenotypeTable:
    """Read the tables in the order of `genotyped_samples` (FID, IID). One `InputError` holds every error."""
    report = ValidationReport()
    return _build_table(settings, genotyped_samples, read_sample_files(settings, report), report)


def parse_phenotype_frame(frame: pd.DataFrame, settings: PhenotypeSettings) -> PhenotypeTable:
    """Parse a DataFrame as a sample table. The ID column is optional; a `Categorical` is categorical."""
    report, frame = ValidationReport(), flatten_frame(frame)
    categorical_names = [
        str(name) for name, dtype in frame.dtypes.items() if isinstance(dtype, pd.CategoricalDtype)
    ]
    settings = settings.model_copy(update={"categorical": [*settings.categorical, *categorical_names]})
    return _build_table(settings, None, convert_frame(frame, settings, report), report)


def _build_table(
    settings: PhenotypeSettings,
    genotyped_samples: pd.DataFrame | None,
    sample_files: Sequence[SampleFile],
    report: ValidationReport,
) -> PhenotypeTable:
    available_names = {name for sample_file in sample_files for name in sample_file.columns}
    required_columns = get_required_columns(settings, available_names)
    for name in settings.traits:
        validate_roles(settings, name, available_names, report)
    sample_index = build_sample_index(settings.sample_filter, genotyped_samples, sample_files, report)
    id_references = validate_id_references(required_columns, sample_files, report)
    columns: dict[str, TextColumn] = {}
    for name in required_columns:
        with report.collect_errors():
            if name not in id_references and (column := sample_index.join_column(name)):
                columns[name] = apply_missing_values(column, settings.missing_values, report)
    phenotypes = _parse_columns(settings, sample_index, columns, report)
    for name in settings.traits:
        with report.collect_errors():
            _add_trait(phenotypes, settings, name, columns, report)
    report.raise_errors()
    return replace(phenotypes, tables=report.tables)


def _parse_columns(
    settings: PhenotypeSettings,
    sample_index: SampleIndex,
    columns: dict[str, TextColumn],
    report: ValidationReport,
) -> PhenotypeTable:
    """Parse all but the outcomes. An invalid column is omitted, and its error is added to `report`."""
    categorical = set(map(normalize_column_name, settings.categorical))

    def parse_each[Parsed](
        names: Iterable[str | None], parse: Callable[[TextColumn], Parsed]
    ) -> dict[str, Parsed]:
        results = {}
        for name in dict.fromkeys(names):
            with report.collect_errors():
                if name is not None and name in columns:
                    results[name] = parse(columns[name])
        return results

    def parse_by_trait[Parsed](
        key: str, parse: Callable[[TextColumn, ValidationReport], Parsed]
    ) -> dict[str, Parsed]:
        names = {name: getattr(trait, key) for name, trait in settings.traits.items()}
        results = parse_each(names.values(), lambda column: parse(column, report))
        return {trait: results[name] for trait, name in names.items() if name in results}

    terms = {
        covariate: parse_term(covariate, columns)
        for trait in settings.traits
        for covariate in settings.get_covariates(trait)
    }
    # The base of a power is numeric, even if its values look like category codes.
    column_types = {
        normalize_column_name(column): False
        for term in terms.values()
        for column, exponent in term
        if exponent
    } | dict.fromkeys(categorical, True)
    operands = parse_each(
        (column for term in terms.values() for column, _ in term),
        lambda column: parse_covariate(column, column_types.get(normalize_column_name(column.name)), report),
    )
    expansions: dict[str, dict[str, Covariate]] = {covariate: {} for covariate in terms}
    for covariate, term in terms.items():
        with report.collect_errors():
            if all(column in operands for column, _ in term):
                expansions[covariate] = expand_term(term, operands)
    scores = parse_each(settings.score_columns.values(), lambda column: parse_score(column, report))
    groups = parse_each(
        settings.groups,
        lambda column: parse_group(column, normalize_column_name(column.name) in categorical, report),
    )
    sets = parse_each([settings.split_column], lambda column: parse_sets(column, report))
    return PhenotypeTable(
        samples=sample_index.samples,
        exclusion_reasons=sample_index.exclusion_reasons,
        declared_families=sample_index.compute_declared_families(),
        outcomes={},
        covariates={
            trait: {
                name: values
                for covariate in settings.get_covariates(trait)
                for name, values in expansions[covariate].items()
            }
            for trait in settings.traits
        },
        complete_masks={},
        scores={name: scores[column] for name, column in settings.score_columns.items() if column in scores},
        groups=groups,
        sets=next(iter(sets.values()), None),
        tables=ResultTables(),
        strata=parse_by_trait("strata", parse_strata),
        strata_columns={name: trait.strata for name, trait in settings.traits.items() if trait.strata},
        sample_weights=parse_by_trait("sample_weights", parse_sample_weights),
        baseline_risks=parse_by_trait("baseline_risk", parse_baseline_risk),
        transforms={
            name: trait.transform
            for name, trait in settings.traits.items()
            if trait.transform and trait.transform != "none"
        },
    )


def _add_trait(
    phenotypes: PhenotypeTable,
    settings: PhenotypeSettings,
    name: str,
    columns: dict[str, TextColumn],
    report: ValidationReport,
) -> None:
    trait = settings.traits[name]
    if not {trait.column or name, trait.time, trait.entry, trait.competing} <= {*columns, None}:
        return  # The error for the absent column is already in `report`.
    phenotypes.outcomes[name], exclusions = parse_outcome(name, trait, columns, report)
    requirements = {
        **{reason: ~excluded_mask for reason, excluded_mask in exclusions.items()},
        "missing the trait": phenotypes.outcomes[name].observed_mask,
        **{
            f"missing covariate {key}": get_observed_mask(value)
            for key, value in phenotypes.covariates[name].items()
        },
    }
    if name in phenotypes.strata:
        requirements["missing the stratum"] = phenotypes.strata[name] >= 0
    for label, values in (
        ("sample weight", phenotypes.sample_weights),
        ("baseline risk", phenotypes.baseline_risks),
    ):
        if name in values:
            requirements[f"missing the {label}"] = ~np.isnan(values[name])
    phenotypes.complete_masks[name] = _apply_requirements(
        name, phenotypes.exclusion_reasons == "", requirements, report
    )
    if not report.errors:  # After an error, these checks would mostly report its consequences.
        move_sparse_factors_to_strata(phenotypes, settings, name, report)
        validate_interactions(phenotypes, settings, name)
        validate_group_prevalence(phenotypes, settings, name)
        validate_model(phenotypes, name, report)


def _apply_requirements(
    name: str, sample_mask: Mask, requirements: dict[str, Mask], report: ValidationReport
) -> Mask:
    """Return the samples that meet all `requirements`, whose keys are the steps of the `flow` table."""
    for step, requirement_mask in requirements.items():
        total_count, sample_mask = int(sample_mask.sum()), sample_mask & requirement_mask
        if excluded_count := total_count - int(sample_mask.sum()):
            report.add_tables(
                record_exclusion("people", step, excluded_count, total_count - excluded_count, trait=name)
            )
        if not sample_mask.any():
            raise InputError(
                f"Trait '{name}' has no complete samples: the last {excluded_count:,} are {step}."
            )
        if excluded_count > total_count / 4 and step.startswith("missing") and step != "missing the trait":
            report.add_diagnostic(
                create_warning(
                    "covariate_missingness",
                    "{excluded_count:,} of {total_count:,} samples are excluded: {reason}.",
                    trait=name,
                    reason=step,
                    excluded_count=SampleCount(excluded_count),
                    total_count=SampleCount(total_count),
                )
            )
    return sample_mask
