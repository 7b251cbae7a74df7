"""Open a reference sequence."""

import tempfile
from pathlib import Path
from typing import Any

from prsflow.core.errors import InputError

MAX_INDEL_SHIFT_BASES = 200  # An equivalent indel may be aligned this far away.


def open_fasta(path: str) -> Any:
    """Return a `pyfaidx.Fasta`. Concurrent jobs must not write an index beside the user's file."""
    import pyfaidx

    with tempfile.TemporaryDirectory(prefix="prsflow-") as directory:
        index_path = Path(f"{path}.fai")
        index_path = index_path if index_path.is_file() else Path(directory, "reference.fai")
        try:
            return pyfaidx.Fasta(path, indexname=str(index_path), as_raw=True, rebuild=False)
        except (OSError, ValueError, ImportError, pyfaidx.FastaIndexingError) as error:
            raise InputError(
                f"{path} (`fasta`) cannot be read: {error}. Give an uncompressed FASTA file."
            ) from error
