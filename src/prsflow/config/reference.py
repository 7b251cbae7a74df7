"""Write the config's reference page and JSON schema from the model. `make docs` runs this."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from pydantic.fields import FieldInfo

from prsflow.config.study import BootstrapSettings, GenomeSettings, GwasSettings, ReferenceSettings, Study
from prsflow.core import limits
from prsflow.core.files import write_text
from prsflow.domain.settings import QualityControlSettings, Section, SplitSettings, TraitSettings
from prsflow.methods.settings import ScoreSettings

_SECTIONS: dict[str, type[Section]] = {
    "Top level": Study,
    "`traits`": TraitSettings,
    "`scores`": ScoreSettings,
    "`split`": SplitSettings,
    "`qc`": QualityControlSettings,
    "`gwas`": GwasSettings,
    "`reference`": ReferenceSettings,
    "`genome`": GenomeSettings,
    "`bootstrap`": BootstrapSettings,
}
_INTRODUCTION = """# The config

<!-- Written by `make docs` from src/prsflow/config/study.py, its sections and core/limits.py. -->

A study is one YAML file; [config.yaml](config.yaml) is the demo's. `prsflow init FILES` writes a template,
and `prsflow check CONFIG` lists its problems. An unknown key is an error. Editors can complete
keys from [schema.json](schema.json).
"""


def render_reference_files() -> dict[str, str]:
    lines = [_INTRODUCTION]
    for title, section in _SECTIONS.items():
        lines += [f"## {title}", "", str(section.__doc__), "", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [
            f"| `{key}` | {_format_default(field)} | {field.description} |"
            for key, field in section.model_fields.items()
        ]
        lines.append("")
    lines += ["## Limits", "", "An input above one of these is rejected at once.", ""]
    lines += ["| Maximum | |", "|---|---|", *_format_limits()]
    return {
        "README.md": "\n".join(lines) + "\n",
        "schema.json": json.dumps(Study.model_json_schema(), indent=2) + "\n",
    }


def _format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default is None or field.default_factory:
        return ""
    return f"`{json.dumps(field.default).strip('"')}`"


def _format_limits() -> Iterator[str]:
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            subject = name.removeprefix("MAX_").replace("_", " ").lower().replace("pcs", "PCs")
            yield f"| {subject} | {value:,} |"


if __name__ == "__main__":
    for file_name, text in render_reference_files().items():
        write_text(Path(sys.argv[1], file_name), text)
