"""Text decoding and column-name normalisation, shared by every reader of users' files."""

import re
from contextlib import suppress

# What Windows and spreadsheets write. A short table cannot distinguish the other 8-bit code pages from these.
LEGACY_ENCODINGS = ["utf_16", "utf_32", "cp1252", "latin_1"]


def decode_text(data: bytes) -> str:
    """Decode UTF-8, or else one of `LEGACY_ENCODINGS`. A byte order mark is removed."""
    with suppress(UnicodeDecodeError):
        return data.decode("utf-8-sig")
    from charset_normalizer import from_bytes

    return str(from_bytes(data, cp_isolation=LEGACY_ENCODINGS, threshold=float("inf")).best())


def normalize_column_name(name: str, *, alphanumeric: bool = False) -> str:
    """Return the key by which column names are compared: `#Chrom` is chrom, `P-value` is p_value.

    By default only whitespace, `_`, `.` and `-` separate words, so that user-defined names such as `CD4+` and
    `CD4` remain distinct. With `alphanumeric`, for the fixed headers of tools, every character other than an
    ASCII letter or digit does: `log(OR)_SE` is log_or_se.
    """
    if alphanumeric:
        return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
    return re.sub(r"[\s_.\-]+", "_", name.removeprefix("#")).casefold()
