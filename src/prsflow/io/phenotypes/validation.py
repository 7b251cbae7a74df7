"""Checks across columns: conflicting roles, sparse factors, and whether a trait's model can be fitted."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from prsflow.core import limits
from prsflow.core.arrays import Integers, Mask
from prsflow.core.diagnostics import create_info
from prsflow.core.errors import InputError, suggest_name
from prsflow.domain.results import ValidationReport
from prsflow.domain.settings import PhenotypeSettings
from prsflow.domain.traits import TARGET
from prsflow.io.phenotypes.columns import Factor
from prsflow.io.phenotypes.covariates import (
    Covariate,
    build_design_matrix,
    get_term_columns,
    validate_level_count,
)
from prsflow.io.phenotypes.files import (
    SampleFile,
)
from prsflow.io.phenotypes.ids import format_examples
from prsflow.io.phenotypes.table import PhenotypeTable
from prsflow.io.tables.text import normalize_column_name
from prsflow.stats.linalg import find_independent_columns

MAX_DUMMY_LEVELS = 150  # Above this, conditioning on a factor is much faster than fitting its indicators.
# Indicators for strata of m samples inflate a log odds ratio by about m / (m - 1) (Breslow and Day 1980).
MIN_SPARSE_LEVELS, MIN_SAMPLES_PER_LEVEL = 11, 15
ASSUMED_TARGET_FRACTION = 0.2  # The split follows the reading of the tables, so its default is assumed.


def validate_id_references(
    required_columns: Mapping[str, str], sample_files: Sequence[SampleFile], report: ValidationReport
) -> set[str]:
    """Report and return the ID columns that a setting uses as data."""
    id_names = {
        normalize_column_name(sample_file.id_name) for sample_file in sample_files if sample_file.id_name
    }
    references = {
        name: config_key
        for name, config_key in required_columns.items()
        if normalize_column_name(name) in id_names
    }
    for name, config_key in references.items():
        report.errors.append(
            f"'{name}' is the column of IDs, so `{config_key}` cannot use it. Remove it there."
        )
    return set(references)


def validate_roles(
    settings: PhenotypeSettings, name: str, available_names: Collection[str], report: ValidationReport
) -> None:
    """Report a column with two roles among a trait's outcome, covariates and scores."""
    trait = settings.traits[name]
    outcome_columns = [
        normalize_column_name(column)
        for column in (trait.column or name, trait.time, trait.competing)
        if column
    ]
    scores = {
        normalize_column_name(column): score for score, column in settings.get_score_columns(name).items()
    }
    if len({*outcome_columns, normalize_column_name(trait.entry or "")}) <= len(outcome_columns):
        report.errors.append(f"`traits.{name}` names one column for two purposes. Use separate columns.")
    for key in ("strata", "sample_weights", "baseline_risk"):
        if normalize_column_name(getattr(trait, key) or "") in outcome_columns:
            report.errors.append(f"`{key}` names a column of the trait '{name}' itself. Name another column.")
    for covariate in (
        column for term in settings.get_covariates(name) for column in get_term_columns(term, available_names)
    ):
        if normalize_column_name(covariate) in (*outcome_columns, *scores):
            role = "part of the outcome" if normalize_column_name(covariate) in outcome_columns else "a score"
            report.errors.append(
                f"'{covariate}' is both a covariate and {role} of the trait '{name}'. "
                f"Give that trait a list without it, as `covariates` under `traits.{name}`."
            )
    for column in set(outcome_columns) & scores.keys():
        report.errors.append(
            f"`scores.{scores[column]}` names a column of the trait '{name}' itself. Name the score's column."
        )


def move_sparse_factors_to_strata(
    phenotypes: PhenotypeTable, settings: PhenotypeSettings, name: str, report: ValidationReport
) -> None:
    """Move a factor that cannot be fitted as indicators from the trait's covariates to its strata."""
    covariates, sample_mask = phenotypes.covariates[name], phenotypes.complete_masks[name]
    factors = {column: values for column, values in covariates.items() if isinstance(values, Factor)}
    if phenotypes.sets is not None:
        sample_mask = sample_mask & (phenotypes.sets == TARGET)
    target_count = sample_mask.sum() * (
        ASSUMED_TARGET_FRACTION if settings.has_genotypes and phenotypes.sets is None else 1
    )
    for column in sorted(factors, key=lambda column: -len(factors[column].levels)):
        codes = factors[column].codes
        level_count = len(np.unique(codes[sample_mask]))
        is_sparse = (
            settings.traits[name].family.has_events
            and level_count >= MIN_SPARSE_LEVELS
            and target_count < MIN_SAMPLES_PER_LEVEL * level_count
        )
        fields: dict[str, Any] = {"trait": name, "column": column}
        if name in phenotypes.strata and _is_nested(
            phenotypes.strata[name], codes, phenotypes.complete_masks[name]
        ):
            del covariates[column]
            template = "The covariate '{column}' is constant within strata, which already adjust for it."
            report.add_diagnostic(create_info("covariate_absorbed", template, **fields))
        elif name not in phenotypes.strata and (is_sparse or len(factors[column].levels) > MAX_DUMMY_LEVELS):
            del covariates[column]
            phenotypes.strata[name], phenotypes.strata_columns[name] = codes.astype(np.int64), column
            template = "The covariate '{column}' has {level_count:,} levels, and is used as `strata`."
            report.add_diagnostic(
                create_info(
                    "covariate_as_strata", template, level_count=len(factors[column].levels), **fields
                )
            )
        elif is_sparse:
            raise InputError(
                f"Trait '{name}': the covariate '{column}' has {level_count:,} levels among "
                f"{sample_mask.sum():,} samples, and so many indicators would bias the score's effect. The "
                f"strata are already '{phenotypes.strata_columns[name]}'. Set `strata` to one column "
                "that combines both, or merge levels."
            )
        else:
            validate_level_count(f"'{column}'", factors[column], limits.MAX_COVARIATE_LEVELS, "a covariate")


def _is_nested(strata: Integers, codes: Integers, sample_mask: Mask) -> bool:
    """Return True if `codes` is constant within every stratum."""
    strata, codes = strata[sample_mask], codes[sample_mask]
    stratum_codes = np.zeros(strata.max() + 1, codes.dtype)
    stratum_codes[strata] = codes
    return bool((stratum_codes[strata] == codes).all())


def validate_interactions(phenotypes: PhenotypeTable, settings: PhenotypeSettings, name: str) -> None:
    covariates = phenotypes.covariates[name]
    for covariate in settings.traits[name].interactions:
        if covariate not in covariates:
            raise InputError(
                f"`traits.{name}.interactions` has '{covariate}', which is not a fitted covariate of that "
                f"trait.{suggest_name(covariate, covariates)} List it under `covariates`, not `strata`."
            )


def validate_group_prevalence(phenotypes: PhenotypeTable, settings: PhenotypeSettings, name: str) -> None:
    """The levels of `genetic_ancestry` are not known until the genotypes are read."""
    trait = settings.traits[name]
    location = f"`group_prevalence` of the trait '{name}'"
    for column, prevalences in trait.group_prevalence.items():
        if column not in phenotypes.groups:
            if column == "genetic_ancestry" and settings.has_genotypes:
                continue
            raise InputError(f"{location} names '{column}', which is not in `groups`. Add it there.")
        levels = set(phenotypes.groups[column].tolist())
        if unknown_levels := sorted(prevalences.keys() - levels):
            raise InputError(
                f"{location} lists '{unknown_levels[0]}', which is not a level of '{column}' "
                f"({', '.join(sorted(levels - {''}))})."
            )
        unlisted_levels = set(phenotypes.groups[column][phenotypes.complete_masks[name]]) - prevalences.keys()
        if unlisted_levels and trait.prevalence is None:
            raise InputError(
                f"{location} has no value for the level '{min(unlisted_levels)}' of '{column}'. Add it, or "
                "set `prevalence` for all levels that are not listed."
            )


def validate_model(phenotypes: PhenotypeTable, name: str, report: ValidationReport) -> None:
    """Report the covariates that will be dropped, and raise `InputError` if no model can be fitted."""
    sample_indices = np.flatnonzero(phenotypes.complete_masks[name])
    _validate_variation(phenotypes, name, phenotypes.complete_masks[name], "the complete samples")
    if phenotypes.sets is not None:
        _validate_variation(
            phenotypes, name, phenotypes.complete_masks[name] & (phenotypes.sets == TARGET), "the target set"
        )
    # Independence in a subset implies independence in all samples, so the first pass usually suffices.
    for subset_indices in (sample_indices[:: 1 + len(sample_indices) // 20_000], sample_indices):
        matrix, names = build_design_matrix(phenotypes.covariates[name], subset_indices)
        independent_indices = set(
            find_independent_columns(
                np.column_stack([matrix, phenotypes.outcomes[name].value[subset_indices]])
            )
        )
        if len(independent_indices) > len(names) == _count_design_columns(phenotypes.covariates[name]):
            return
    # Only a survival trait can be constant here: every sample has the event, and the times differ.
    if len(names) not in independent_indices and np.ptp(phenotypes.outcomes[name].value[sample_indices]):
        raise InputError(
            f"The covariates of '{name}' ({format_examples(names, 8)}) determine it exactly in its "
            f"{len(sample_indices):,} samples. Remove the covariate that duplicates the trait."
        )
    if dropped_names := [
        covariate for index, covariate in enumerate(names) if index not in independent_indices
    ]:
        template = "Covariates dropped as constant or collinear: {covariates}."
        report.add_diagnostic(
            create_info(
                "covariates_dropped", template, trait=name, covariates=format_examples(dropped_names, 20)
            )
        )


def _count_design_columns(covariates: dict[str, Covariate]) -> int:
    return sum(len(value.levels) - 1 if isinstance(value, Factor) else 1 for value in covariates.values())


def _validate_variation(phenotypes: PhenotypeTable, name: str, sample_mask: Mask, subset_name: str) -> None:
    family, values = phenotypes.outcomes[name].family, phenotypes.outcomes[name].value[sample_mask]
    if not len(values):
        defect = "no complete samples"
    elif family.has_events and not values.any():
        defect = f"no {family.case_noun}"
    elif not family.has_time and values.min() == values.max():
        defect = "no controls" if family.has_controls else "a constant value"
    else:
        return
    raise InputError(
        f"Trait '{name}' has {defect} in {subset_name} ({len(values):,} samples). "
        "Check its coding, its missing covariates and the split."
    )
