"""The one error that users are meant to see, and its presentation."""

import difflib
import errno
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

DISK_FULL = "The disk is full. Free some space, and run the same command again."


class InputError(ValueError):
    """An input file or a setting is invalid.

    The message names the file, the location, the cause and the fix, and is shown without a traceback.
    Several errors that were detected together are passed as several arguments.
    """

    def __str__(self) -> str:
        return "\n".join(self.args)


def format_error(error: Exception) -> str | None:
    """Return the message for an error that the user can fix, or None for a defect in prsflow."""
    if isinstance(error, InputError):
        causes = error.args
    elif isinstance(error, MemoryError):
        causes = ("Out of memory. Allow more memory, or raise `shards`, and run the same command again.",)
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        causes = (DISK_FULL,)
    elif isinstance(error, OSError) and error.filename:
        causes = (f"{error.filename} cannot be accessed: {error.strerror}. Check its path and permissions.",)
    else:
        return None
    return "".join(f"Error: {cause}\n" for cause in causes)


@contextmanager
def handle_input_errors() -> Iterator[None]:
    """Exit with status 1 and a message, without a traceback, on an error that the user can fix."""
    try:
        yield
    except Exception as error:
        if (message := format_error(error)) is None:
            raise
        sys.stderr.write(message)
        sys.exit(1)


def suggest_name(name: str, choices: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that suggests the closest choice; '' if none is close."""
    choices_by_key = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(name.casefold(), choices_by_key, n=1)
    return f" Did you mean '{choices_by_key[matches[0]]}'?" if matches else ""
