"""The settings and GWAS-SSF metadata of summary statistics. The Snakefile imports this: keep numpy out."""

from dataclasses import dataclass
from pathlib import Path

from prsflow.core.errors import InputError
from prsflow.domain.settings import Parameters

_SAMPLE_SIZE_KEYS = {"n": "sample_size", "n_cases": "case_count", "n_controls": "control_count"}


class SummaryStatisticsInput(Parameters):
    """A summary statistics file and the settings for reading it.

    `columns` maps roles to column names, and overrides the detected format. `sample_size` is the effective
    sample size to use if the file has none. With `needs_sample_size`, having neither is an error.
    """

    path: str
    columns: dict[str, str]
    sample_size: float | None
    needs_sample_size: bool

    @property
    def paths(self) -> list[str]:
        """`path`, and its metadata file if that exists."""
        metadata_path = get_metadata_path(self.path)
        return [self.path, str(metadata_path)] if metadata_path.is_file() else [self.path]


@dataclass(frozen=True)
class Metadata:
    """`sample_sizes` has the nonzero totals of `n`, `n_cases` and `n_controls` over the study's samples."""

    genome_assembly: str
    is_zero_based: bool
    sample_sizes: dict[str, float]


def get_metadata_path(path: str | Path) -> Path:
    return Path(f"{path}-meta.yaml")


def read_metadata(sumstats_path: Path) -> Metadata | None:
    """Return the metadata of the file at `sumstats_path`, or None if it has no metadata file."""
    path = get_metadata_path(sumstats_path)
    if not path.is_file():
        return None
    import yaml

    try:
        document = dict(yaml.safe_load(path.read_bytes()) or {})
        samples = [dict(sample) for sample in document.get("samples") or []]
        totals = {
            role: sum(float(sample.get(key) or 0) for sample in samples)
            for role, key in _SAMPLE_SIZE_KEYS.items()
        }
    except (yaml.YAMLError, TypeError, ValueError, OSError) as error:
        raise InputError(f"{path} is not valid GWAS-SSF metadata ({error}). Correct or remove it.") from error
    return Metadata(
        genome_assembly=str(document.get("genome_assembly")),
        is_zero_based=document.get("coordinate_system") == "0-based",
        sample_sizes={role: total for role, total in totals.items() if total},
    )
