"""Which study an output directory belongs to, so that another study cannot overwrite its results."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from prsflow import __version__
from prsflow.config.loading import parse_study, read_config
from prsflow.config.output_paths import OutputPaths
from prsflow.config.study import Study
from prsflow.core.errors import InputError
from prsflow.core.files import write_text
from prsflow.io.output_directory import has_results, lock_output_directory, validate_output_directory

_COPY_PREFIX = ".copy-of-"
_OWNER_FILE = ".prsflow-study"
_WORK_STAMP_FILE = "work/stamp.json"


def identify_workflow(study: Study, config_paths: Sequence[str | Path]) -> list[str]:
    """Return the identity of a workflow run: its config files, relative to the output directory."""
    directory = Path(study.output).resolve()
    names = [os.path.relpath(Path(path).resolve(), directory) for path in config_paths] or ["no config file"]
    return [
        unquote(name.removeprefix(_COPY_PREFIX)) if name.startswith(_COPY_PREFIX) else name for name in names
    ]


def get_config_copy_path(output_directory: Path, config_path: Path) -> Path:
    """Return the path for a copy of a config that has the identity of the original."""
    name = os.path.relpath(config_path.resolve(), output_directory.resolve())
    return output_directory / f"{_COPY_PREFIX}{quote(name, safe='')}"


def identify_evaluation(study: Study) -> list[str]:
    """Return the identity of a `prsflow evaluate` run: its trait and its first table."""
    (trait,), (table,) = study.traits, identify_workflow(study, study.samples[:1])
    return [f"prsflow evaluate {table} --trait {trait}"]


def validate_owner(study: Study, identity: Sequence[str]) -> None:
    """Raise `InputError` unless the output directory is unused, or holds this study or an edit of it."""
    directory = Path(study.output)
    validate_output_directory(directory)
    if not has_results(directory):
        return
    owner = _read_owner(directory)
    if owner is None:
        is_owner = _extends_recorded_study(study, directory / "provenance.json")
    else:
        is_owner = (
            _is_same_source(owner["identity"], identity)
            or _is_replay(identity)
            or _has_settings(owner, study)
        )
    if not is_owner:
        source = f" ({', '.join(owner['identity'])})" if owner else ""
        raise InputError(
            f"The output directory {directory} holds the results of another study{source}, which this run "
            "would overwrite. Name another `output`, or delete that directory if its results are obsolete."
        )


def acquire_output_directory(study: Study, identity: Sequence[str]) -> None:
    """Validate and lock the directory, and record its owner."""
    validate_owner(study, identity)
    outputs = OutputPaths(study)
    lock_output_directory(outputs.directory, outputs.results)
    previous_owner = _read_owner(outputs.directory)
    if previous_owner and _is_replay(identity):  # The config that was replayed remains the owner.
        identity = previous_owner["identity"]
    write_text(outputs / _OWNER_FILE, json.dumps({"identity": identity, "config": _dump_settings(study)}))


def remove_outdated_work(study: Study) -> None:
    """Delete work/ and individuals/ if another version wrote them, or the `remove` list has changed.

    Jobs overwrite only the files of the current settings, so others could keep a withdrawn sample's values.
    """
    outputs, status = OutputPaths(study), Path(study.remove).stat() if study.remove else None
    stamp = json.dumps([__version__, study.remove, status and [status.st_size, status.st_mtime_ns]])
    stamp_path = outputs / _WORK_STAMP_FILE
    if not stamp_path.exists() or stamp_path.read_text(encoding="utf-8") != stamp:
        for name in ("work", "individuals") if study.remove else ("work",):
            shutil.rmtree(outputs / name, ignore_errors=True)
        write_text(stamp_path, stamp)


def _read_owner(directory: Path) -> dict[str, Any] | None:
    path = directory / _OWNER_FILE
    return json.loads(path.read_bytes()) if path.exists() else None


def _is_same_source(first: Sequence[str], second: Sequence[str]) -> bool:
    """A config file of overrides may be added or dropped."""
    return set(first) <= set(second) or set(second) <= set(first)


def _is_replay(identity: Sequence[str]) -> bool:
    """Return True for the directory's own provenance.json, or the copy that `prsflow run` makes of it."""
    return any(name == "provenance.json" or name.startswith(".provenance-") for name in identity)


def _has_settings(owner: dict[str, Any], study: Study) -> bool:
    """A renamed or moved config still describes the same study."""
    return bool(owner["config"] == _dump_settings(study))


def _dump_settings(study: Study) -> dict[str, Any]:
    return study.model_dump(mode="json", exclude={"output"}, exclude_defaults=True)


def _extends_recorded_study(study: Study, provenance_path: Path) -> bool:
    """Without a record of its owner, a directory goes to a study of the same data that loses no score."""
    if not provenance_path.exists():
        return True
    recorded = parse_study(read_config(provenance_path), str(provenance_path))
    has_same_data = (recorded.genotypes, recorded.samples) == (study.genotypes, study.samples)
    return has_same_data and set(recorded.pairs) <= set(study.pairs)
