"""The sections of a config that library code receives. The Snakefile imports this, so it avoids numpy."""

from os.path import expanduser
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from prsflow.core import limits
from prsflow.core.errors import suggest_name
from prsflow.stats.outcome_families import FAMILIES, FamilyName, OutcomeFamily, get_family


def _to_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else [] if value is None else value


def to_lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Names = Annotated[list[str], BeforeValidator(_to_list, json_schema_input_type=list[str] | str)]
PathText = Annotated[str, Field(min_length=1), AfterValidator(expanduser)]
Paths = Annotated[list[PathText], BeforeValidator(_to_list, json_schema_input_type=list[str] | str)]
Probabilities = Annotated[
    list[Annotated[float, Field(gt=0, lt=1)]],
    BeforeValidator(_to_list, json_schema_input_type=list[float] | float),
]
MissingCalls = Annotated[Literal["impute", "reference"], BeforeValidator(to_lower_case)]


class Section(BaseModel):
    """A mapping that users write. Its fields have the defaults and the descriptions of the config."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, values: Any) -> Any:
        keys = values if isinstance(values, dict) else ()
        if unknown_keys := [str(key) for key in keys if key not in cls.model_fields]:
            listing = f" The valid keys are: {', '.join(cls.model_fields)}."
            hints = {key: suggest_name(key, cls.model_fields) or listing for key in unknown_keys}
            raise ValueError(" ".join(f"Unknown key '{key}'.{hint}" for key, hint in hints.items()))
        return values


class Parameters(BaseModel):
    """Settings derived from a config. No field may have a default, so none can be omitted unnoticed."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if defaults := [name for name, field in cls.model_fields.items() if not field.is_required()]:
            raise TypeError(f"{cls.__name__} must not give defaults to {defaults}.")

    @property
    def paths(self) -> list[str]:
        """The input files that these settings name."""
        return []


class TraitSettings(Section):
    """One trait. Its key under `traits` is its name."""

    type: Annotated[FamilyName, BeforeValidator(to_lower_case)]
    """The type of outcome, which determines the model: linear, logistic or Cox."""
    column: str | None = None
    """The column of values, case status or event status. Default: the trait's name."""
    covariates: Names | None = None
    """Covariates for this trait, instead of the study's."""
    prevalence: float | None = Field(default=None, gt=0, lt=1)
    """Binary: the population prevalence. Required for liability-scale R2 and absolute risk."""
    group_prevalence: dict[str, dict[str, Annotated[float, Field(gt=0, lt=1)]]] = Field(
        default_factory=dict, max_length=1
    )
    """Binary: the prevalence in each level of one of `groups`, for risks: `{sex: {F: 0.1, M: 0.2}}`."""
    time: str | None = None
    """Survival: the column with the time of the event or of the end of follow-up."""
    entry: str | None = None
    """Survival: the column with the time at which follow-up began, on the scale of `time`."""
    competing: str | None = None
    """Survival: the column that marks a competing event, such as death from another cause."""
    horizon: float | None = Field(default=None, gt=0)
    """Survival: the time at which risk and calibration are stated. Default: chosen from the follow-up."""
    exclude_prevalent: bool = False
    """Survival: exclude, and count, samples whose time is negative or before `entry`."""
    transform: Annotated[Literal["log", "inverse_normal", "none"], BeforeValidator(to_lower_case)] | None = (
        None
    )
    """Quantitative: the scale of the analysis. Default: as given, and also transformed if it is skewed."""
    strata: str | None = None
    """The column of strata for this trait, instead of the study's."""
    sample_weights: str | None = None
    """The column of sampling weights for this trait, instead of the study's."""
    baseline_risk: str | None = None
    """Binary or survival: a column with an existing clinical risk, as a probability, to add the score to."""
    risk_thresholds: Probabilities = Field(default_factory=list)
    """The risks at which `baseline_risk` is cut into categories, for reclassification."""
    interactions: Names = Field(default_factory=list)
    """Covariates along which the score's effect is tested for a change."""

    @property
    def family(self) -> OutcomeFamily:
        return get_family(self.type)

    @model_validator(mode="after")
    def _validate_family_keys(self) -> Self:
        if self.family.has_time and self.time is None:
            raise ValueError(f"A {self.type} trait requires `time`, the column of follow-up times.")
        for key, value in self:
            owners = [family.name for family in FAMILIES.values() if key in family.setting_keys]
            if value and owners and self.type not in owners:
                raise ValueError(
                    f"`{key}` is for {' and '.join(owners)} traits only. Remove it, or change `type`."
                )
        if self.baseline_risk and self.family.has_time and not self.horizon:
            raise ValueError("`baseline_risk` requires `horizon`, the time up to which it states the risk.")
        if self.risk_thresholds and not self.baseline_risk:
            raise ValueError("`risk_thresholds` requires `baseline_risk`, the column of existing risks.")
        return self


class SplitSettings(Section):
    """How samples are divided into discovery, tuning and target sets. The split is grouped by family."""

    target: float = Field(default=0.2, gt=0, lt=1)
    """The fraction of samples held out for evaluation."""
    tuning: float = Field(default=0.1, ge=0, lt=1)
    """The fraction of samples on which hyperparameters are tuned. With 0, they are tuned from `sumstats`."""
    column: str | None = None
    """A column with discovery, tuning or target for each sample. A blank excludes the sample."""
    folds: int | None = Field(default=None, ge=2, le=limits.MAX_FOLDS)
    """Use cross-validation with this many folds, so that every sample is evaluated. For small cohorts."""
    max_kinship: float | None = Field(default=0.0884, gt=0, lt=0.5)
    """Samples with a higher KING kinship are one family. `null` uses declared families (FID) only."""

    @model_validator(mode="after")
    def _validate_fractions(self) -> Self:
        if self.target + self.tuning >= 1:
            raise ValueError("`target` and `tuning` leave no discovery samples. Make their sum less than 1.")
        if self.column and self.folds:
            raise ValueError("`column` and `folds` are mutually exclusive. Remove one.")
        return self


DEFAULT_VARIANT_CALL_RATE, DEFAULT_SAMPLE_CALL_RATE = 0.95, 0.9


class QualityControlSettings(Section):
    """Filters on genotypes. None uses an outcome."""

    maf: float = Field(default=0.01, ge=0, lt=0.5)
    """The minimum minor allele frequency."""
    info: float = Field(default=0.8, ge=0, le=1)
    """The minimum imputation quality, where the genotype file gives one."""
    variant_call_rate: float | None = Field(default=None, ge=0, le=1)
    """The minimum call rate of a variant. Default: 0.95, or 0.05 where missing calls are the norm."""
    person_call_rate: float | None = Field(default=None, ge=0, le=1)
    """The minimum call rate of a sample. Default: 0.9, or 0.5 where missing calls are the norm."""
    hardy_weinberg: float = Field(default=1e-10, ge=0, lt=1)
    """The minimum p-value for a departure from Hardy-Weinberg that ancestry cannot explain. 0 disables it."""
    variants: PathText | None = None
    """A file of the variant IDs on which weights may be fitted, such as HapMap3."""


class GenotypeOptions(Parameters):
    """The settings `genome`, `fasta` and `missing_calls`. None means that a setting is not declared."""

    autosome_count: int | None
    fasta: str | None
    missing_calls: MissingCalls | None

    @property
    def paths(self) -> list[str]:
        return [self.fasta] if self.fasta else []


DEFAULT_GENOTYPE_OPTIONS = GenotypeOptions.model_construct(
    autosome_count=None, fasta=None, missing_calls=None
)


class SampleFilter(Parameters):
    """The ID lists that restrict a study, and the name of the ID column in all of its tables."""

    keep: str | None
    remove: str | None
    id_column: str | None

    @property
    def paths(self) -> list[str]:
        return [path for path in (self.keep, self.remove) if path]


class PhenotypeSettings(Parameters):
    """All that reading the sample tables requires of a study."""

    samples: list[str]
    sample_filter: SampleFilter
    covariates: list[str]
    categorical: list[str]
    missing_values: list[str] | None
    """The codes that mean missing; None if the study does not declare them."""
    traits: dict[str, TraitSettings]
    """With the study's `strata` and `sample_weights` filled in."""
    score_columns: dict[str, str]
    """The column of each score that is read from the tables, by score."""
    score_traits: dict[str, list[str] | None]
    """The traits of each of those scores; None for all."""
    groups: list[str]
    split_column: str | None
    has_genotypes: bool
    has_overlap_lists: bool

    @property
    def paths(self) -> list[str]:
        return [*self.samples, *self.sample_filter.paths]

    def get_covariates(self, trait: str) -> list[str]:
        covariates = self.traits[trait].covariates
        return self.covariates if covariates is None else covariates

    def get_score_columns(self, trait: str) -> dict[str, str]:
        """Return the column of each of the trait's scores that is read from the tables."""
        return {
            score: column
            for score, column in self.score_columns.items()
            if trait in (self.score_traits[score] or [trait])
        }
