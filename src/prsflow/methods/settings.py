"""A score's settings, and what a trait's scores require. The Snakefile imports this, so it avoids numpy."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from prsflow.core.errors import InputError
from prsflow.domain.settings import Names, Paths, PathText, Section, to_lower_case
from prsflow.io.scoring_files.catalog import ScoringFileInput
from prsflow.methods.base import MethodRequirements, WeightMethod
from prsflow.methods.bayes import Bayes
from prsflow.methods.clump_threshold import ClumpThreshold
from prsflow.methods.ensemble import Ensemble
from prsflow.methods.registry import METHODS

_OVERLAP_KEYWORDS = ("none", "unknown")

if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = Literal[*METHODS]


def _normalize_overlap(value: Any) -> Any:
    return to_lower_case(value) if to_lower_case(value) in _OVERLAP_KEYWORDS else value


STUDY_GWAS = "study"


class GwasEntry(Section):
    """One GWAS in a `sumstats` list. A path alone is short for `{path: PATH}`."""

    path: PathText
    """A file of summary statistics, or `study` for the study's own GWAS."""
    columns: dict[str, str] = Field(default_factory=dict)
    """The names of columns that are not recognised."""
    n: float | None = Field(default=None, gt=0)
    """The effective sample size, where the file does not give it."""
    ld_reference: Paths = Field(default_factory=list)
    """Genotypes of this GWAS's ancestry. Default: the score's `ld_reference`."""

    @property
    def is_study(self) -> bool:
        return self.path == STUDY_GWAS

    @property
    def identity(self) -> str:
        """Equal for entries of the same statistics. One file may hold several GWAS, in different columns."""
        return f"{self.path} {sorted(self.columns.items())}"

    @model_validator(mode="after")
    def _validate_study(self) -> Self:
        if self.is_study and (self.columns or self.n or self.ld_reference):
            raise ValueError("The study's own GWAS takes no `columns`, `n` or `ld_reference`.")
        return self


def _parse_sumstats(value: Any) -> Any:
    if not isinstance(value, list | dict):
        return value
    entries = value if isinstance(value, list) else [value]
    return [entry if isinstance(entry, dict | GwasEntry) else {"path": entry} for entry in entries]


class _CommonSettings(Section):
    method: Annotated[MethodName, BeforeValidator(to_lower_case)] | None = None
    """Fit weights by this method, from the study's own GWAS unless `sumstats` is given."""
    weights: PathText | None = None
    """A scoring file, or a PGS Catalog ID such as PGS000001."""
    column: str | None = None
    """A column of the sample tables that already holds the score."""
    model: PathText | None = None
    """Another study's model.zip, whose score and frozen predictions are evaluated."""
    traits: Names | None = None
    """The traits that the score is for. Default: all."""
    sumstats: Annotated[
        list[GwasEntry] | PathText | None,
        BeforeValidator(
            _parse_sumstats, json_schema_input_type=list[GwasEntry | PathText] | GwasEntry | PathText | None
        ),
    ] = None
    """A file of summary statistics, or a list of GWAS to fit jointly: first the trait's own, then others."""
    ld_reference: Paths = Field(default_factory=list)
    """Genotypes for the LD of `sumstats`. Default: the study's, or the samples of the GWAS's ancestry."""
    annotations: PathText | None = None
    """A table of functional annotations for the prior: a variant ID or position, then numeric columns."""
    columns: dict[str, str] = Field(default_factory=dict)
    """For `sumstats` or `weights` whose columns are not recognised: their names, as `effect_allele: A1`."""
    n: float | None = Field(default=None, gt=0)
    """The effective sample size of `sumstats`, where the file does not give it."""
    overlap: Annotated[PathText, BeforeValidator(_normalize_overlap)] = "unknown"
    """The sample overlap with an external score's training data: `none`, `unknown`, or a file of IDs."""
    min_coverage: float = Field(default=0.75, ge=0, le=1)
    """The fraction of a scoring file, by count and by weight, that the cohort and each sample must have."""


def _list_base_classes() -> list[type[Section]]:
    """Return the bases of `ScoreSettings`, reversed because pydantic lists the last base's fields first."""
    classes: list[type[Section]] = [_CommonSettings, *(method.options_class for method in METHODS.values())]
    bases = [base for base in dict.fromkeys(classes) if base.model_fields]
    key_counts = Counter(key for base in bases for key in base.model_fields)
    if duplicates := [key for key, count in key_counts.items() if count > 1]:
        raise TypeError(f"The score keys {duplicates} are defined more than once. Rename the new options.")
    return bases[::-1]


if TYPE_CHECKING:
    _AllKeys = _CommonSettings
else:

    class _AllKeys(*_list_base_classes()):
        pass


class ScoreSettings(_AllKeys):
    """One score, named by its key under `scores`. Give one of `method`, `weights`, `column` and `model`."""

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if sum(source is not None for source in (self.method, self.weights, self.column, self.model)) != 1:
            raise ValueError("Give exactly one of `method`, `weights`, `column` and `model`.")
        if self.sumstats and not (self.weight_method and self.weight_method.accepts_sumstats):
            names = sorted(name for name, method in METHODS.items() if method.accepts_sumstats)
            raise ValueError(f"`sumstats` requires {_format_methods(names)}.")
        self._validate_options()
        self._validate_joint_fit()
        if self.columns and not (self.sumstats or self.weights):
            raise ValueError(
                "`columns` describes a `sumstats` or `weights` file. Set one, or remove `columns`."
            )
        if self.n and not self.sumstats:
            raise ValueError("`n` describes a `sumstats` file. Set `sumstats`, or remove `n`.")
        if self.overlap != "unknown" and not self.is_external:
            raise ValueError("`overlap` is for scores from `sumstats`, `weights`, `column` or `model` only.")
        return self

    def _validate_joint_fit(self) -> None:
        paths = [entry.path for entry in self.gwas_entries]
        if (len(paths) > 1 or self.annotations) and not (
            self.weight_method and self.weight_method.supports_joint_fit
        ):
            names = sorted(name for name, method in METHODS.items() if method.supports_joint_fit)
            raise ValueError(f"Several `sumstats`, and `annotations`, require {_format_methods(names)}.")
        if self.sumstats is not None and not set(paths) - {STUDY_GWAS}:
            raise ValueError("`sumstats` names no file. Name one, or remove `sumstats`.")
        if len(paths) > 1 and (self.n or self.columns):
            raise ValueError(
                "With several `sumstats`, give `n` and `columns` per file, as in `{path: FILE, n: 5000}`."
            )
        if len({entry.identity for entry in self.gwas_entries}) < len(paths):
            raise ValueError("`sumstats` lists a GWAS twice. List each once.")
        if self.ld_reference and not self.sumstats:
            raise ValueError(
                "A score's `ld_reference` is for its `sumstats`. Otherwise, set it at the top level."
            )

    @property
    def gwas_entries(self) -> list[GwasEntry]:
        """`sumstats` as a list. The score's `columns`, `n` and `ld_reference` are defaults for its files."""
        entries = [GwasEntry(path=self.sumstats)] if isinstance(self.sumstats, str) else self.sumstats or []
        keys = ("columns", "n", "ld_reference")
        return [
            entry
            if entry.is_study
            else entry.model_copy(update={key: getattr(entry, key) or getattr(self, key) for key in keys})
            for entry in entries
        ]

    def get_gwas_entries(self, name: str) -> dict[str, GwasEntry]:
        """Return `gwas_entries` by their keys in work files and match logs: `name`, `name.gwas2`..."""
        return {
            f"{name}.gwas{index + 1}" if index else name: entry
            for index, entry in enumerate(self.gwas_entries)
        }

    def _validate_options(self) -> None:
        """Compare with the defaults, not with the keys given: a stored dump has every method's options."""
        for key, field in type(self).model_fields.items():
            owners = [name for name, method in METHODS.items() if key in method.options_class.model_fields]
            is_default = getattr(self, key) == field.get_default(call_default_factory=True)
            if owners and self.method not in owners and not is_default:
                raise ValueError(f"`{key}` is for {_format_methods(owners)} only.")

    @property
    def weight_method(self) -> WeightMethod[Any] | None:
        return METHODS[self.method] if self.method else None

    @property
    def requirements(self) -> MethodRequirements:
        return self.weight_method.get_requirements(self) if self.weight_method else MethodRequirements()

    @property
    def is_external(self) -> bool:
        return bool(self.sumstats or self.weights or self.column or self.model)

    @property
    def is_ensemble(self) -> bool:
        return self.weight_method is not None and self.weight_method.combines_scores

    @property
    def needs_gwas(self) -> bool:
        return self.requirements.gwas and (
            not self.sumstats or any(entry.is_study for entry in self.gwas_entries)
        )

    @property
    def needs_tuning(self) -> bool:
        return self.requirements.tuning

    @property
    def needs_sample_size(self) -> bool:
        return self.weight_method is not None and self.weight_method.needs_sample_size

    @property
    def is_fitted_in_cohort(self) -> bool:
        return self.needs_gwas or self.needs_tuning

    @property
    def scoring_file_input(self) -> ScoringFileInput:
        return ScoringFileInput(path=str(self.weights), columns=self.columns, min_coverage=self.min_coverage)

    @property
    def overlap_file(self) -> str | None:
        return None if self.overlap in _OVERLAP_KEYWORDS else self.overlap

    @property
    def may_overlap(self) -> bool:
        return self.is_external and self.overlap == "unknown"


def _format_methods(names: list[str]) -> str:
    return " or ".join(f"`method: {name}`" for name in names)


def create_default_scores() -> dict[str, ScoreSettings]:
    return {
        "ensemble": ScoreSettings(method=Ensemble.name),
        "bayes": ScoreSettings(method=Bayes.name),
        "ct": ScoreSettings(method=ClumpThreshold.name),
    }


if TYPE_CHECKING:
    from prsflow.domain.traits import TraitData

MIN_TUNING_SAMPLES = 10
NO_TUNING_HINT = "use a method that requires no tuning: `bayes`, or `clump_threshold` with `p` and `r2`."


def _can_join_ensemble(score: ScoreSettings) -> bool:
    """A column has no weights to combine, and a score that overlaps the tuning set would be favoured."""
    return not (score.is_ensemble or score.column or score.model or score.may_overlap)


def _has_ensemble(scores: Mapping[str, ScoreSettings]) -> bool:
    return any(score.is_ensemble for score in scores.values())


def select_ensemble_members(scores: Mapping[str, ScoreSettings]) -> dict[str, ScoreSettings]:
    """Return the scores that an ensemble combines: the eligible ones, or else the default scores."""
    members = {name: score for name, score in scores.items() if _can_join_ensemble(score)}
    # The prefix keeps these names distinct from those of the study's scores.
    return members or {
        f"built-in {name}": score
        for name, score in create_default_scores().items()
        if _can_join_ensemble(score)
    }


def get_requirements(scores: Mapping[str, ScoreSettings]) -> MethodRequirements:
    """Return the union of the requirements of `scores` and of their ensemble's members."""
    members = select_ensemble_members(scores) if _has_ensemble(scores) else {}
    all_scores = [*scores.values(), *members.values()]
    return MethodRequirements(
        gwas=any(score.needs_gwas for score in all_scores),
        tuning=any(score.needs_tuning for score in all_scores),
        correlations=any(score.requirements.correlations for score in all_scores),
    )


def can_tune_from_statistics(scores: Mapping[str, ScoreSettings]) -> bool:
    """Return True if no score needs the study's GWAS, and an ensemble's members start from the same GWAS.

    A member that was fitted on other data may have seen the held-out fraction of that GWAS.
    """
    members = select_ensemble_members(scores).values() if _has_ensemble(scores) else ()
    if get_requirements(scores).gwas or not all(member.sumstats for member in members):
        return False
    return len({member.gwas_entries[0].identity for member in members}) <= 1


def select_fit_inputs(scores: Mapping[str, ScoreSettings]) -> dict[str, ScoreSettings]:
    """Return the scores that have a method, and the scoring files that an ensemble combines."""
    has_ensemble = _has_ensemble(scores)
    return {
        name: score
        for name, score in scores.items()
        if score.method or (has_ensemble and _can_join_ensemble(score))
    }


def order_scores(scores: Mapping[str, ScoreSettings]) -> list[str]:
    """Return the names with the headline score first: the ensemble, or else the first in the config.

    The order never depends on a result, which would bias the headline.
    """
    return sorted(scores, key=lambda name: not scores[name].is_ensemble)


def validate_tuning_set(tuning: TraitData) -> None:
    """Raise `InputError` if the tuning set is too small or its outcome is constant."""
    covariate_count, values = tuning.covariates.shape[1], tuning.outcome.value
    if len(tuning) < (required_count := covariate_count + MIN_TUNING_SAMPLES):
        raise InputError(
            f"Trait '{tuning.name}' has {len(tuning)} samples in the tuning set; {required_count} are "
            f"required ({covariate_count} covariates and PCs + {MIN_TUNING_SAMPLES}). Raise `split.tuning`, "
            f"reduce `pcs`, or {NO_TUNING_HINT}"
        )
    if values.min() == values.max():
        raise InputError(
            f"Trait '{tuning.name}' cannot be tuned: all {len(tuning):,} samples in the tuning set have the "
            f"same outcome. Raise `split.tuning`, or {NO_TUNING_HINT}"
        )
