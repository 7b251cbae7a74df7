"""What every step is given: its declared parameters, and the job's files."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from prsflow.config.study import Study, StudyRequirements
from prsflow.core.files import open_atomic, to_file_name
from prsflow.domain import settings

if TYPE_CHECKING:
    import pandas as pd

    from prsflow.domain.genotypes.dataset import Genotypes
    from prsflow.domain.results import ResultTables


class GenotypeFiles(settings.Parameters):
    """The files of one `genotypes` setting. `cache_paths` has the transcoded form of each slow file."""

    files: list[str]
    sidecar_paths: dict[str, list[str]]
    cache_paths: dict[str, str]
    options: settings.GenotypeOptions

    @property
    def paths(self) -> list[str]:
        return [path for file in self.files for path in (file, *self.sidecar_paths[file])]

    def __bool__(self) -> bool:
        return bool(self.files)

    def open(self) -> Genotypes:
        from prsflow.io.genotypes.opening import open_genotypes

        cache_paths = {Path(path): Path(cache_path) for path, cache_path in self.cache_paths.items()}
        return open_genotypes([Path(path) for path in self.files], cache_paths, self.options)

    def read_samples(self) -> pd.DataFrame | None:
        """Return the table of samples without opening the genotypes; None if there are no files."""
        if not self.files:
            return None
        from prsflow.io.genotypes.opening import read_samples

        return read_samples([Path(path) for path in self.files])


@dataclass(frozen=True)
class StudyContext:
    """The whole study, from which each step selects its parameters when the Snakefile is read."""

    study: Study
    requirements: StudyRequirements
    genotypes: GenotypeFiles
    ld_reference: GenotypeFiles
    reference: GenotypeFiles
    gwas_panels: dict[str, GenotypeFiles]
    """The `ld_reference` of each of `study.external_gwas`."""
    shard_count: int
    ld_shard_count: int
    scoring_shard_count: int
    config: dict[str, Any]
    """The config as provenance.json records it: resolved, but with PGS Catalog IDs in place of files."""


class StepParameters(settings.Parameters):
    """Every setting that a step reads. Their dump is the step's rerun key, and the job gets nothing else."""

    @classmethod
    def from_study(cls, context: StudyContext) -> Self:
        raise NotImplementedError

    @classmethod
    def from_study_by_wildcard(cls, context: StudyContext) -> Mapping[str, Self]:
        """Return the parameters by wildcard value. A step whose jobs all share them has the one key ''."""
        return {"": cls.from_study(context)}

    @property
    def paths(self) -> list[str]:
        """The user's files that the step reads."""
        return [path for _, value in self if isinstance(value, settings.Parameters) for path in value.paths]

    @property
    def cache_paths(self) -> list[str]:
        return [
            path
            for _, value in self
            if isinstance(value, GenotypeFiles)
            for path in value.cache_paths.values()
        ]


def get_trait_key(trait: str) -> str:
    """Return a trait's name in wildcards and work files. A study without traits has the trait ''."""
    return to_file_name(trait) if trait else "scores"


def describe_final_fit(fit_count: int) -> str:
    """Return the note in the header of an exported GWAS or scoring file."""
    if fit_count == 1:
        return ""
    return "Fitted on everyone, and not itself evaluated: the report is of the cross-fitted folds."


def save_pickle(path: str | Path, value: Any) -> None:
    """Work files are pickles. Each version of prsflow writes its own, and users never read them."""
    with open_atomic(path) as temporary, temporary.open("wb") as file:
        pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)


@dataclass(frozen=True)
class Job:
    """A rule's `input`, `output`, `wildcards` and `threads`."""

    input: Any
    output: Any
    wildcards: Any
    threads: int

    @property
    def shard_index(self) -> int:
        return int(self.wildcards.shard)

    def load_all(self, name: str) -> Iterator[Any]:
        paths: str | Sequence[str] = self.input.get(name, ())
        for path in [paths] if isinstance(paths, str) else paths:
            with Path(path).open("rb") as file:
                yield pickle.load(file)

    def load(self, name: str) -> Any:
        """Return the input's value, or None if this study has no such input."""
        return next(self.load_all(name), None)

    def load_merged(self, name: str) -> dict[Any, Any]:
        """Merge inputs that each hold a dictionary."""
        return {key: value for mapping in self.load_all(name) for key, value in mapping.items()}

    def load_results(self) -> ResultTables:
        from prsflow.domain.results import concat_tables

        return concat_tables(self.load_all("results"))

    def save(self, **values: Any) -> None:
        for name, value in values.items():
            save_pickle(self.output[name], value)
