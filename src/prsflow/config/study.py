"""The config's top level: with its sections, the one source of defaults, the schema and the reference."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from prsflow.core import limits
from prsflow.domain.settings import (
    GenotypeOptions,
    MissingCalls,
    Names,
    Paths,
    PathText,
    PhenotypeSettings,
    QualityControlSettings,
    SampleFilter,
    Section,
    SplitSettings,
    TraitSettings,
    to_lower_case,
)
from prsflow.io.scoring_files.catalog import download_scoring_file, is_catalog_id
from prsflow.io.sumstats.metadata import SummaryStatisticsInput
from prsflow.methods.settings import (
    ScoreSettings,
    can_tune_from_statistics,
    create_default_scores,
    get_requirements,
)

GENETIC_ANCESTRY = "genetic_ancestry"
_HUMAN_AUTOSOME_COUNT = 22


class BootstrapSettings(Section):
    """The resampling behind the confidence intervals."""

    replicates: int = Field(default=1000, ge=20, le=limits.MAX_REPLICATES)
    """The number of times that the target set is resampled."""
    jobs: int = Field(default=1, ge=1, le=limits.MAX_BOOTSTRAP_JOBS)
    """The number of jobs among which the replicates are divided. It never changes a result."""


class GenomeSettings(Section):
    """A genome other than the human one, if its chromosomes are numbered."""

    autosomes: int = Field(ge=1, le=limits.MAX_AUTOSOMES)
    """The number of autosomes. Higher numbers are X, Y, XY and MT, as in PLINK."""


class GwasSettings(Section):
    """The study's own GWAS."""

    model: Annotated[Literal["auto", "mixed", "fixed"], BeforeValidator(to_lower_case)] = "auto"
    """`mixed`, `fixed`, or `auto`: mixed if the samples are related or structured beyond their covariates."""


class ReferenceSettings(Section):
    """A reference panel with population labels."""

    genotypes: Paths = Field(min_length=1)
    """The panel's genotype files."""
    labels: PathText
    """A table with an ID column and `population`."""


def _parse_genome(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lower() != "human":
        raise ValueError(f"Expected `human` or `{{autosomes: N}}`, not '{value}'.")
    return {"autosomes": _HUMAN_AUTOSOME_COUNT}


@dataclass(frozen=True)
class ExternalGwas:
    """One file of a score's `sumstats`."""

    score: str
    sumstats: SummaryStatisticsInput
    ld_reference: list[str]
    min_coverage: float


@dataclass(frozen=True)
class StudyRequirements:
    """The traits that require a GWAS, tuning and fitted weights, and the scores that are read from files."""

    gwas_traits: list[str]
    tuning_traits: list[str]
    fitted_traits: list[str]
    sumstats_scores: list[str]
    """The keys of `Study.external_gwas`."""
    scoring_file_scores: list[str]
    needs_correlations: bool
    can_tune_from_statistics: bool
    """Whether every score can be fitted without an outcome of the cohort."""

    @property
    def training_traits(self) -> list[str]:
        """The traits whose outcomes weights are fitted or tuned on."""
        return [trait for trait in self.fitted_traits if trait in (*self.gwas_traits, *self.tuning_traits)]


class Study(Section):
    """The top level. Relative paths start at the working directory."""

    output: PathText = "results/study"
    """The directory for results. It must be new, empty, or written by prsflow."""
    seed: int = Field(default=1, ge=0)
    """The seed of the split, the bootstrap and every other random choice."""
    genotypes: Paths = Field(default_factory=list)
    """A .bed, .pgen, .bgen, .vcf.gz or .bcf file; a list of them; or a path with `{chrom}` in it."""
    genome_build: Literal["GRCh37", "GRCh38"] | None = None
    """The genotypes' build. It is written into exported files, and selects the PGS Catalog download."""
    genome: Annotated[
        GenomeSettings | None,
        BeforeValidator(_parse_genome, json_schema_input_type=GenomeSettings | Literal["human"] | None),
    ] = None
    """`human`, or `{autosomes: N}`. Default: human, unless the chromosomes (1A, Gm01, 29) show otherwise."""
    chains: Paths = Field(default_factory=list)
    """Chain files that lift external files and panels to the genotypes' build. Default: UCSC's, if needed."""
    fasta: PathText | None = None
    """The reference sequence, which supplies REF at the sites that a sequencing VCF omits."""
    missing_calls: MissingCalls | None = None
    """`impute`, the default, or `reference`, for VCFs that were merged from variant-only files."""
    samples: Paths = Field(default_factory=list)
    """One or more tables of traits, covariates and scores, joined by ID."""
    id_column: str | None = None
    """The column of IDs. Common names such as IID, ID, sample_id and eid are detected."""
    keep: PathText | None = None
    """A file of IDs: all other samples are excluded."""
    remove: PathText | None = None
    """A file of IDs to exclude."""
    missing_values: Names | None = None
    """Codes that mean missing in the sample tables, such as `[-1, -3]`. `[]` declares that there are none."""
    covariates: Names = Field(default_factory=list)
    """Columns, or terms such as `age^2` and `age*sex`, to adjust for in the GWAS and in the nested models."""
    categorical: Names = Field(default_factory=list)
    """Covariates whose numbers are category codes. Text columns are always categorical."""
    strata: str | None = None
    """A column of matched sets or centres on which the evaluation conditions."""
    sample_weights: str | None = None
    """A column of sampling weights for the evaluation."""
    pcs: int | None = Field(default=None, ge=0, le=limits.MAX_PCS)
    """The number of PCs to adjust for. Default: 10 if there are traits and the variants describe ancestry."""
    traits: dict[str, TraitSettings] = Field(default_factory=dict, max_length=limits.MAX_TRAITS)
    """The traits, by name. With none, scores are computed but not evaluated."""
    split: SplitSettings = Field(default_factory=SplitSettings)
    """How samples are divided into sets."""
    qc: QualityControlSettings = Field(default_factory=QualityControlSettings)
    """Filters on genotypes."""
    gwas: GwasSettings = Field(default_factory=GwasSettings)
    """The association model."""
    reference: ReferenceSettings | None = None
    """A labelled panel on which PCs are fitted, genetic ancestry is assigned and scores are normalised."""
    ld_reference: Paths = Field(default_factory=list)
    """Genotypes of an LD reference panel. Default: the cohort's samples outside the target set."""
    scores: dict[str, ScoreSettings] = Field(
        default_factory=create_default_scores, min_length=1, max_length=limits.MAX_SCORES
    )
    """The scores, by name. Default: `ensemble`, `bayes` and `ct`, from the study's own GWAS."""
    groups: Names = Field(default_factory=list)
    """Columns within whose levels every score is also evaluated."""
    quantiles: int = Field(default=10, ge=2, le=100)
    """The number of equal groups in the quantile table."""
    quantile_reference: Annotated[Literal["lowest", "middle"], BeforeValidator(to_lower_case)] = "lowest"
    """The quantile against which the others are compared: `lowest` or `middle`."""
    min_cell_count: int = Field(default=limits.MIN_CELL_COUNT, ge=0)
    """Smaller counts of samples are written only inside individuals/ and work/."""
    bootstrap: BootstrapSettings = Field(default_factory=BootstrapSettings)
    """The resampling behind the confidence intervals."""
    shards: int | None = Field(default=None, ge=1, le=limits.MAX_SHARDS)
    """The number of jobs for the GWAS, LD and allele counts. Default: by size. It never changes a result."""

    @model_validator(mode="after")
    def _add_ancestry_group(self) -> Self:
        if self.reference and GENETIC_ANCESTRY not in self.groups:
            self.groups.append(GENETIC_ANCESTRY)
        return self

    @property
    def pc_count(self) -> int:
        return self.pcs if self.pcs is not None else 10 if self.genotypes and self.traits else 0

    def get_covariates(self, trait: str) -> list[str]:
        return self.phenotype_settings.get_covariates(trait)

    def get_scores(self, trait: str) -> dict[str, ScoreSettings]:
        return {name: score for name, score in self.scores.items() if trait in (score.traits or [trait])}

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Every trait with each of its scores. A study without traits has the trait ''."""
        return [(trait, score) for trait in self.traits or [""] for score in self.get_scores(trait)]

    @property
    def external_gwas(self) -> dict[str, ExternalGwas]:
        """Every file of `sumstats`, by the keys of `ScoreSettings.get_gwas_entries`."""
        return {
            key: ExternalGwas(
                name,
                SummaryStatisticsInput(
                    path=entry.path,
                    columns=entry.columns,
                    sample_size=entry.n,
                    needs_sample_size=score.needs_sample_size,
                ),
                entry.ld_reference,
                score.min_coverage,
            )
            for name, score in self.scores.items()
            for key, entry in score.get_gwas_entries(name).items()
            if not entry.is_study
        }

    @property
    def overlap_files(self) -> list[str]:
        return sorted({score.overlap_file for score in self.scores.values() if score.overlap_file})

    @property
    def input_paths(self) -> list[str]:
        """Every input file but the genotypes."""
        paths = [
            *self.samples,
            self.keep,
            self.remove,
            self.qc.variants,
            self.fasta,
            self.reference.labels if self.reference else None,
        ]
        for score in self.scores.values():
            paths += [score.weights, score.annotations, score.model]
        paths += [path for gwas in self.external_gwas.values() for path in gwas.sumstats.paths] + self.chains
        return [*filter(None, paths), *self.overlap_files]

    @property
    def is_human(self) -> bool:
        """As declared. The genotypes may show otherwise."""
        return self.genome is None or self.genome.autosomes == _HUMAN_AUTOSOME_COUNT

    @property
    def genotype_options(self) -> GenotypeOptions:
        return GenotypeOptions(
            autosome_count=self.genome.autosomes if self.genome else None,
            fasta=self.fasta,
            missing_calls=self.missing_calls,
        )

    @property
    def sample_filter(self) -> SampleFilter:
        return SampleFilter(keep=self.keep, remove=self.remove, id_column=self.id_column)

    @property
    def phenotype_settings(self) -> PhenotypeSettings:
        columns = {name: score.column for name, score in self.scores.items() if score.column}
        return PhenotypeSettings(
            samples=self.samples,
            sample_filter=self.sample_filter,
            covariates=self.covariates,
            categorical=self.categorical,
            missing_values=self.missing_values,
            traits={
                name: trait.model_copy(
                    update={
                        key: getattr(trait, key) or getattr(self, key) for key in ("strata", "sample_weights")
                    }
                )
                for name, trait in self.traits.items()
            },
            score_columns=columns,
            score_traits={name: self.scores[name].traits for name in columns},
            groups=[name for name in self.groups if name != GENETIC_ANCESTRY or not self.reference],
            split_column=self.split.column,
            has_genotypes=bool(self.genotypes),
            has_overlap_lists=bool(self.overlap_files),
        )

    @property
    def training_phenotype_settings(self) -> PhenotypeSettings:
        """`phenotype_settings` without what only the evaluation reads, so that it reruns no fit."""
        settings = self.phenotype_settings
        cleared: dict[str, Any] = {
            "prevalence": None,
            "group_prevalence": {},
            "horizon": None,
            "risk_thresholds": [],
            "interactions": [],
        }
        traits = {name: trait.model_copy(update=cleared) for name, trait in settings.traits.items()}
        return settings.model_copy(
            update={"traits": traits, "score_columns": {}, "score_traits": {}, "groups": []}
        )

    @property
    def requirements(self) -> StudyRequirements:
        scores = {trait: self.get_scores(trait) for trait in self.traits or [""]}
        by_trait = {trait: get_requirements(trait_scores) for trait, trait_scores in scores.items()}
        return StudyRequirements(
            gwas_traits=[trait for trait in by_trait if by_trait[trait].gwas],
            tuning_traits=[trait for trait in by_trait if by_trait[trait].tuning],
            fitted_traits=[
                trait for trait in scores if any(score.method for score in scores[trait].values())
            ],
            sumstats_scores=list(self.external_gwas),
            scoring_file_scores=[name for name, score in self.scores.items() if score.weights],
            needs_correlations=any(requirements.correlations for requirements in by_trait.values()),
            can_tune_from_statistics=all(map(can_tune_from_statistics, scores.values())),
        )

    def download_inputs(self) -> Study:
        """Replace PGS Catalog IDs by files. Call it before any job starts: compute nodes may be offline."""
        scores = dict(self.scores)
        for name, score in scores.items():
            if score.weights and is_catalog_id(score.weights):
                path = download_scoring_file(score.weights, self.genome_build)
                scores[name] = score.model_copy(update={"weights": str(path)})
        return self.model_copy(update={"scores": scores})


def get_score_column(trait: str, score: str) -> str:
    """Return a score's name in the tables of samples. A study without traits has the trait ''."""
    return f"{trait}.{score}" if trait else score
