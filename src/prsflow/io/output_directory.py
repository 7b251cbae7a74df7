"""The output directory: it holds only prsflow's files, and one run at a time writes to it.

Snakemake deletes whatever is at an output path. So every result is entered in a manifest before it is
written, and a directory that holds any other file is rejected.
"""

import fcntl
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from prsflow.core.errors import InputError
from prsflow.core.files import TEMPORARY_PREFIX, write_text

MANIFEST = ".prsflow-files"
_LOCK = ".prsflow-lock"
_SCRATCH_DIRECTORIES = ("work", "logs")


def validate_output_directory(directory: Path) -> None:
    """Raise `InputError` if `directory` holds a file that prsflow did not write."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"The output {directory} is a file. Name a new or empty directory.")
    manifest = _read_manifest(directory)
    for name in _iter_files(directory, skip=_SCRATCH_DIRECTORIES if (directory / MANIFEST).exists() else ()):
        if name not in manifest:
            raise InputError(
                f"The output directory {directory} contains {name}, which prsflow did not write and might "
                "overwrite. Move that file, or name a new or empty directory as the output."
            )


def has_results(directory: Path) -> bool:
    return any(_iter_files(directory, skip=_SCRATCH_DIRECTORIES))


def validate_input_locations(directory: Path, input_paths: Iterable[str | Path]) -> None:
    for path in input_paths:
        if Path(path).resolve().is_relative_to(directory.resolve()):
            raise InputError(
                f"The input {path} is inside the output directory {directory}, where it could be "
                "overwritten. Name a new or empty directory as the output."
            )


def lock_output_directory(directory: Path, result_paths: Iterable[Path]) -> None:
    """Lock `directory` until this process exits, in whatever way: the kernel then releases the lock."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(directory / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        register_results(directory, result_paths)
    except BlockingIOError:
        raise InputError(
            f"Another run is writing to {directory}. Wait until it ends, or name another output directory."
        ) from None
    except OSError as error:
        raise InputError(
            f"The output directory {directory} cannot be used: {error.strerror}. It requires free space, "
            "write permission, and a file system that supports locks."
        ) from None


def register_results(directory: Path, result_paths: Iterable[Path]) -> None:
    manifest = _read_manifest(directory)
    names = manifest | _to_relative_names(directory, result_paths)
    if names != manifest:
        _write_manifest(directory, names)


def remove_stale_results(directory: Path, result_paths: Iterable[Path]) -> None:
    """Delete the results of earlier settings that are not in `result_paths`, and killed jobs' files."""
    current_names = _to_relative_names(directory, result_paths)
    existing_names = _read_manifest(directory).intersection(_iter_files(directory, _SCRATCH_DIRECTORIES))
    for name in existing_names - current_names:
        (directory / name).unlink()
    for temporary in directory.rglob(f"{TEMPORARY_PREFIX}*"):
        temporary.unlink(missing_ok=True)
    _write_manifest(directory, current_names)


def _to_relative_names(directory: Path, paths: Iterable[Path]) -> set[str]:
    return {path.relative_to(directory).as_posix() for path in paths}


def _read_manifest(directory: Path) -> set[str]:
    path = directory / MANIFEST
    return set(path.read_text(encoding="utf-8").splitlines()) if path.exists() else set()


def _write_manifest(directory: Path, names: set[str]) -> None:
    write_text(directory / MANIFEST, "".join(f"{name}\n" for name in sorted(names)))


def _iter_files(directory: Path, skip: Iterable[str]) -> Iterator[str]:
    """Yield relative paths. Hidden files are ignored: no result is one, and file managers create them."""
    for parent, children, names in os.walk(directory):
        relative = Path(parent).relative_to(directory)
        children[:] = [name for name in children if name[0] != "." and str(relative / name) not in skip]
        links = [name for name in children if Path(parent, name).is_symlink()]
        yield from ((relative / name).as_posix() for name in (*names, *links) if name[0] != ".")
