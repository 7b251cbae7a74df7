"""Messages for the user: diagnostics with a code and fields, rendered last, and terminal output."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

Level = Literal["info", "warning"]


class SampleCount(int):
    """A count of samples, cases or families, which an output that is shared must not show if it is small."""


class Message:
    """A `str.format` template with its fields. A field may be another `Message`, or a list of them."""

    def __init__(self, template: str, /, **fields: Any) -> None:
        self.template, self.fields = template, fields

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Message) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"Message({self.render()!r})"

    def render(self, min_cell_count: int = 0) -> str:
        """Return the text. If any `SampleCount` is below `min_cell_count`, all are written as bounds.

        The large counts are hidden too, because a known total minus those would reveal the small one.
        """
        has_small_count = any(0 < count < min_cell_count for count in _iter_counts(self))
        return _render_field(self, min_cell_count if has_small_count else 0)


def _iter_counts(field: Any) -> Iterator[SampleCount]:
    if isinstance(field, SampleCount):
        yield field
    elif isinstance(field, Message | list):
        for child in field.fields.values() if isinstance(field, Message) else field:
            yield from _iter_counts(child)


class _Bound(str):
    def __format__(self, format_spec: str) -> str:
        return str(self)


def _render_field(field: Any, threshold: int) -> Any:
    if isinstance(field, Message):
        return field.template.format(
            **{name: _render_field(value, threshold) for name, value in field.fields.items()}
        )
    if isinstance(field, list):
        return ", ".join(str(_render_field(item, threshold)) for item in field)
    if isinstance(field, SampleCount) and threshold and field:
        return _Bound(f"<{threshold}" if field < threshold else f"≥{threshold}")
    return field


@dataclass(frozen=True)
class Diagnostic:
    """Something that the user should know about a study, a trait or a score.

    Code and tests depend on `code` and `fields`, never on the wording. A warning is shown with the headline.
    """

    code: str
    level: Level
    message: Message
    trait: str = ""
    score: str = ""

    @property
    def fields(self) -> dict[str, Any]:
        return self.message.fields

    def render(self, min_cell_count: int = 0) -> str:
        return self.message.render(min_cell_count)


def create_info(
    code: str, template: str, /, *, trait: str = "", score: str = "", **fields: Any
) -> Diagnostic:
    return Diagnostic(code, "info", Message(template, **fields), trait, score)


def create_warning(
    code: str, template: str, /, *, trait: str = "", score: str = "", **fields: Any
) -> Diagnostic:
    return Diagnostic(code, "warning", Message(template, **fields), trait, score)


def format_diagnostics(diagnostics: Iterable[Diagnostic], level: Level | None = None) -> list[str]:
    """Return one line for the terminal per distinct diagnostic, or per diagnostic of `level`."""
    lines = []
    for diagnostic in diagnostics:
        if level in (None, diagnostic.level):
            subject = ", ".join(filter(None, (diagnostic.trait, diagnostic.score)))
            label = "Warning" if diagnostic.level == "warning" else "Note"
            lines.append(f"{label}{f' ({subject})' if subject else ''}: {diagnostic.render()}")
    return list(dict.fromkeys(lines))


def print_messages(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr)
