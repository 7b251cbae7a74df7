"""Atomic writes, and file names derived from users' text."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

TEMPORARY_PREFIX = ".unfinished-"


@contextmanager
def open_atomic(path: str | Path) -> Iterator[Path]:
    """Yield a hidden temporary path with the same suffix, and rename it to `path` on success."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{TEMPORARY_PREFIX}{os.urandom(4).hex()}.{path.name}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    with open_atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def to_file_name(text: str) -> str:
    """Return `text` if it is safe in a path and a shell, and otherwise a sanitised form with a short hash."""
    safe = re.sub(r"[^A-Za-z0-9_.-]|^[.-]", "_", text)[:80]
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
