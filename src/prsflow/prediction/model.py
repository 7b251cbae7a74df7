"""A stored model, and its file: a ZIP archive of JSON and Parquet, which docs/prediction.md specifies."""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from prsflow import __version__
from prsflow.ancestry.classification import AncestryClassifier, AncestryRange
from prsflow.core.arrays import Floats, Integers
from prsflow.core.errors import InputError
from prsflow.core.files import open_atomic
from prsflow.evaluation.risk.outcome_model import OutcomeModel

FORMAT_VERSION = 1
KEY_COLUMNS = ["chromosome", "position", "id", "effect_allele", "other_allele"]
_WEIGHT_COLUMNS = ["weight_0", "weight_1", "weight_2", "weight_missing"]
_MAX_MEMBER_BYTES = 8 * 2**30


@dataclass(frozen=True)
class Normalization:
    """A score's mean and log variance, each an intercept followed by a slope per PC.

    `independent_fraction` is the variance that its variants would give without LD, over its actual variance.
    """

    mean: Floats
    log_variance: Floats
    log_variance_range: Floats
    independent_fraction: float

    def compute_z(self, raw: Floats, pcs: Floats) -> Floats:
        log_variance = np.clip(self.log_variance[0] + pcs @ self.log_variance[1:], *self.log_variance_range)
        return (raw - self.mean[0] - pcs @ self.mean[1:]) * np.exp(-log_variance / 2)

    def compute_variance_fraction(self, called_fraction: Floats) -> Floats:
        """Return the fraction of the variance that a random subset of the variants retains.

        A variant's own variance remains with probability f, and a covariance of two variants with f^2.
        """
        return called_fraction * (called_fraction + self.independent_fraction * (1 - called_fraction))


@dataclass(frozen=True)
class StoredScore:
    """`by_code` is [variants, 4]: the terms of 0, 1 and 2 copies of the effect allele, and of a missing call.

    `variant_indices` refer to `StoredModel.variants`. `normalization` is None for a constant score, and
    `outcome` is None without a trait. `metrics` are rows of metrics.tsv, and `limits` are sentences.
    """

    trait: str
    name: str
    variant_indices: Integers
    by_code: Floats
    offset: float
    min_coverage: float
    normalization: Normalization | None
    outcome: OutcomeModel | None
    metrics: list[dict[str, Any]]
    limits: list[str]

    @property
    def effects(self) -> Floats:
        """The additive effect of one effect allele."""
        return (self.by_code[:, 2] - self.by_code[:, 0]) / 2


@dataclass(frozen=True)
class AncestryModel:
    """PCs are the standardised calls of `variant_indices` times `loadings`, which is [variants, PCs].

    Divided by `shrinkage`, they are on the scale of the samples that the PCA was fitted on.
    """

    variant_indices: Integers
    frequencies: Floats
    loadings: Floats
    shrinkage: Floats
    ancestry_range: AncestryRange | None
    classifier: AncestryClassifier | None


@dataclass(frozen=True)
class StoredModel:
    """Each trait's scores, with its headline score first.

    The expected dosage of variant i is `2 * variants.frequency[i] + dosage_slopes[i] . (pcs - pc_means)`.
    The two missing fractions are the mean and a bound over the target set, at the variants of `ancestry`.
    """

    variants: pd.DataFrame
    dosage_slopes: Floats
    pc_means: Floats
    ancestry: AncestryModel
    scores: list[StoredScore]
    genome_build: str | None
    autosome_count: int | None
    missing_fraction: float
    max_missing_fraction: float


def write_model(path: str | Path, model: StoredModel) -> None:
    ancestry = model.ancestry
    manifest = {
        "format_version": FORMAT_VERSION,
        "prsflow_version": __version__,
        "genome_build": model.genome_build,
        "autosome_count": model.autosome_count,
        "missing_fraction": model.missing_fraction,
        "max_missing_fraction": model.max_missing_fraction,
        "pc_means": model.pc_means,
        "shrinkage": ancestry.shrinkage,
        "ancestry_range": ancestry.ancestry_range and ancestry.ancestry_range.to_dict(),
        "classifier": ancestry.classifier and ancestry.classifier.to_dict(),
        "scores": [
            {
                **{key: getattr(score, key) for key in ("trait", "name", "offset", "min_coverage")},
                "normalization": score.normalization and vars(score.normalization),
                "outcome": score.outcome and score.outcome.to_json(),
                "metrics": score.metrics,
                "limits": score.limits,
            }
            for score in model.scores
        ],
    }
    variant_columns = {name: pa.array(model.variants[name]) for name in [*KEY_COLUMNS, "frequency"]}
    tables = {
        "variants": variant_columns | _to_numbered_columns("slope", model.dosage_slopes),
        "ancestry": {"variant": ancestry.variant_indices, "frequency": ancestry.frequencies}
        | _to_numbered_columns("loading", ancestry.loadings),
    }
    for index, score in enumerate(model.scores):
        weights = dict(zip(_WEIGHT_COLUMNS, score.by_code.T, strict=True))
        tables[f"weights/{index}"] = {"variant": score.variant_indices, **weights}
    text = json.dumps(_to_json_value(manifest), indent=1, allow_nan=False)
    # A ZipInfo has a fixed date, so equal models give equal bytes.
    with open_atomic(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.writestr(zipfile.ZipInfo("model.json"), text)
        for name, columns in tables.items():
            buffer = pa.BufferOutputStream()
            pq.write_table(pa.table(columns), buffer, compression="zstd", use_dictionary=["chromosome"])
            archive.writestr(zipfile.ZipInfo(f"{name}.parquet"), buffer.getvalue().to_pybytes())


def _to_numbered_columns(prefix: str, matrix: Floats) -> dict[str, Floats]:
    return {f"{prefix}_{number}": column for number, column in enumerate(matrix.T, 1)}


def _to_json_value(value: Any) -> Any:
    """Convert numpy values, and NaN, which JSON lacks, to null."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value


def read_model(path: str | Path) -> StoredModel:
    """Raise `InputError` for a file that is corrupt, is of a later format, or has no score."""
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(_read_member(archive, "model.json"))
            if manifest["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {manifest['format_version']}, and prsflow {__version__} "
                    f"reads up to {FORMAT_VERSION}. Upgrade prsflow."
                )
            model = _parse_model(archive, manifest)
    except InputError, FileNotFoundError, PermissionError, IsADirectoryError:
        raise
    except (zipfile.BadZipFile, LookupError, TypeError, ValueError, OSError, EOFError, RuntimeError) as error:
        raise InputError(
            f"{path} is corrupt, or is not a prsflow model ({type(error).__name__}: {error}). Copy model.zip "
            "from the study's output directory again."
        ) from error
    if not model.scores:
        raise InputError(
            f"{path} has no score, because its study had fewer samples than `min_cell_count`. "
            "Use a model from a larger study."
        )
    return model


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    if (size := archive.getinfo(name).file_size) > _MAX_MEMBER_BYTES:
        raise ValueError(f"{name} declares {size:,} bytes")
    return archive.read(name)


def _parse_model(archive: zipfile.ZipFile, manifest: dict[str, Any]) -> StoredModel:
    def read_table(name: str) -> pa.Table:
        return pq.ParquetFile(pa.BufferReader(_read_member(archive, f"{name}.parquet"))).read()

    def get_indices(table: pa.Table) -> Integers:
        indices = table["variant"].cast(pa.int64()).to_numpy()
        if (np.diff(indices, prepend=-1, append=len(variants)) <= 0).any():
            raise ValueError("`variant` does not ascend within the variant table")
        return indices

    pc_count, variants, ancestry = len(manifest["pc_means"]), read_table("variants"), read_table("ancestry")
    numbers = range(1, pc_count + 1)
    scores = []
    for index, entry in enumerate(manifest["scores"]):
        weights, values = read_table(f"weights/{index}"), entry["normalization"]
        normalization = values and Normalization(
            _to_vector(values["mean"], pc_count + 1),
            _to_vector(values["log_variance"], pc_count + 1),
            _to_vector(values["log_variance_range"], 2),
            float(values["independent_fraction"]),
        )
        scores.append(
            StoredScore(
                str(entry["trait"]),
                str(entry["name"]),
                get_indices(weights),
                _to_matrix(weights, _WEIGHT_COLUMNS),
                float(entry["offset"]),
                float(entry["min_coverage"]),
                normalization,
                entry["outcome"] and OutcomeModel.from_json(entry["outcome"]),
                list(entry["metrics"]),
                list(map(str, entry["limits"])),
            )
        )
    return StoredModel(
        variants.select([*KEY_COLUMNS, "frequency"]).to_pandas(),
        _to_matrix(variants, [f"slope_{number}" for number in numbers], np.float32),
        _to_vector(manifest["pc_means"], pc_count),
        AncestryModel(
            get_indices(ancestry),
            _to_matrix(ancestry, ["frequency"])[:, 0],
            _to_matrix(ancestry, [f"loading_{number}" for number in numbers]),
            _to_vector(manifest["shrinkage"], pc_count),
            manifest["ancestry_range"] and AncestryRange.from_dict(manifest["ancestry_range"]),
            manifest["classifier"] and AncestryClassifier.from_dict(manifest["classifier"]),
        ),
        scores,
        manifest["genome_build"],
        manifest["autosome_count"],
        float(manifest["missing_fraction"]),
        float(manifest["max_missing_fraction"]),
    )


def _to_vector(values: list[float], length: int) -> Floats:
    vector = np.array(values, float)
    if vector.shape != (length,) or not np.isfinite(vector).all():
        raise ValueError(f"expected {length} finite numbers")
    return vector


def _to_matrix(table: pa.Table, names: list[str], dtype: type = np.float64) -> Floats:
    columns: Floats = np.empty((len(names), len(table)), dtype)
    for column, name in zip(columns, names, strict=True):
        column[:] = table[name].to_numpy()
    if not np.isfinite(columns).all():
        raise ValueError(f"the columns {names} have missing values")
    return columns.T
