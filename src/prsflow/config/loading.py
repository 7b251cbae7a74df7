"""Read and validate a config, and write the provenance record, which is itself a valid config."""

import hashlib
import platform
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from prsflow import __version__
from prsflow.config.study import Study, get_score_column
from prsflow.core import limits
from prsflow.core.errors import InputError, suggest_name
from prsflow.core.files import to_file_name
from prsflow.core.parallel import map_ordered
from prsflow.io.tables.text import decode_text

PROVENANCE_KEYS = ("config", "versions", "inputs")
_LIBRARIES = ("numpy", "scipy", "pandas", "pyarrow", "numba", "matplotlib", "isal", "pgenlib", "cyvcf2")
_NAME_KEYS = frozenset(
    [
        "output",
        "column",
        "covariates",
        "categorical",
        "groups",
        "traits",
        "time",
        "entry",
        "competing",
        "strata",
        "sample_weights",
        "baseline_risk",
        "interactions",
        "id_column",
    ]
)
_INVISIBLE_CHARACTERS = {"\t": "a tab", "\u00a0": "a no-break space", "\u3000": "a full-width space"}


def is_provenance(settings: Mapping[str, Any]) -> bool:
    return all(isinstance(settings.get(key), Mapping) for key in PROVENANCE_KEYS)


def compute_checksums(paths: Iterable[str], threads: int) -> dict[str, dict[str, Any]]:
    def hash_file(path: str) -> tuple[str, dict[str, Any]]:
        with Path(path).open("rb") as file:
            return path, {"sha256": hashlib.file_digest(file, "sha256").hexdigest(), "bytes": file.tell()}

    return dict(map_ordered(hash_file, paths, threads))


def build_provenance(
    config: Mapping[str, Any], checksums: Mapping[str, Any], **launcher_versions: str
) -> dict[str, Any]:
    """`launcher_versions` are of programs that started this process, which its environment may lack."""
    libraries = {name: metadata.version(name) for name in _LIBRARIES}
    versions = {"prsflow": __version__, "python": platform.python_version(), **launcher_versions, **libraries}
    return {"config": config, "versions": versions, "inputs": checksums}


def compare_provenance(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> list[str]:
    """Return the reasons why a study that was replayed from `earlier` may give other numbers."""
    versions = [
        f"{name} was {version}, and is now {later['versions'].get(name)}."
        for name, version in earlier["versions"].items()
        if later["versions"].get(name) != version
    ]
    return versions + [
        f"{path} has changed since that run: its checksum differs."
        for path, checksum in earlier["inputs"].items()
        if later["inputs"].get(path, checksum) != checksum
    ]


class _StrictLoader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        """Reject a duplicate key. YAML keeps the last one, which would silently drop a trait or a setting."""
        keys = set()
        for key, value in node.value:
            if str(key.value) in keys:
                raise yaml.MarkedYAMLError(
                    problem=f"'{key.value}' is given twice", problem_mark=key.start_mark
                )
            keys.add(str(key.value))
            self._validate_number(key, is_name=True)
            for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                self._validate_number(item, is_name=str(key.value) in _NAME_KEYS)
        return super().construct_mapping(node, deep)

    def _validate_number(self, node: yaml.Node, is_name: bool) -> None:
        """Reject what YAML 1.1 would change silently: 010 is 8, 1:30 is 90, and the name 250.10 is 250.1."""
        if not node.tag.endswith((":int", ":float")):
            return
        parsed = str(self.construct_object(node))
        is_octal_or_sexagesimal = re.fullmatch(r"[-+]?0\d+|.*:.*", node.value)
        if parsed != node.value and (is_name or is_octal_or_sexagesimal):
            raise InputError(
                f"line {node.start_mark.line + 1}: YAML reads {node.value} as the number {parsed}. "
                f"Write it in quotes, as '{node.value}'."
            )


def read_config(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > limits.MAX_CONFIG_BYTES:
            raise InputError(f"{path} is too large to be a config. Check that it is the right file.")
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"The config {path} cannot be read: {error.strerror}. Check its path.") from None
    try:
        settings = yaml.load(text, _StrictLoader)
    except InputError as error:
        raise InputError(f"{path}, {error}") from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        if invisible := re.search(r"^[^#\n]*?([\t\u00a0\u3000])", text, re.MULTILINE):
            raise InputError(
                f"{path}, line {text.count('\n', 0, invisible.start()) + 1} has "
                f"{_INVISIBLE_CHARACTERS[invisible[1]]}, which YAML does not allow there. Use plain spaces."
            ) from None
        raise InputError(
            f"{path}{f', line {mark.line + 1}' if mark else ''}: {getattr(error, 'problem', error)}. "
            "Indent with spaces, give each key once, and quote text that contains { } [ ] : or #."
        ) from None
    if not isinstance(settings, dict) or not settings:
        raise InputError(f"{path} contains no `key: value` settings. `prsflow init` writes a template.")
    return settings


def parse_study(settings: Mapping[str, Any], source: str = "config") -> Study:
    """Validate `settings`, which may be a provenance record. `source` names them in error messages."""
    if is_provenance(settings):
        overrides = {key: value for key, value in settings.items() if key not in PROVENANCE_KEYS}
        settings = {**settings["config"], **overrides}
    try:
        study = Study.model_validate(dict(settings))
    except ValidationError as error:
        raise InputError(*(_format_field_error(details, source) for details in error.errors())) from None
    if errors := [*_check_required_inputs(study), *_check_score_traits(study), *_check_names(study)]:
        raise InputError(*(f"{source}: {error}" for error in errors))
    return study


def _format_field_error(details: Mapping[str, Any], source: str) -> str:
    location = ".".join(key for key in details["loc"] if isinstance(key, str))
    value, text = details["input"], details["msg"].removeprefix("Value error, ")
    if details["type"] == "missing":
        text = "This key is required. Add it."
    elif details["type"] in ("model_type", "dict_type"):
        text = "Expected a mapping, written as {key: value}."
    elif details["type"] == "string_type" and not isinstance(value, dict | list):
        text = f"YAML reads this as {value!r}, not as text. Put quotes around the name."
    elif details["type"] != "value_error":
        text += "." if isinstance(value, dict | list) else f", not {value!r}."
    return f"{source}{f', at `{location}`' if location else ''}: {text}"


def _check_required_inputs(study: Study) -> Iterator[str]:
    if study.traits and not study.samples:
        yield "`traits` are read from `samples`. Name at least one table there."
    if study.genotypes:
        return
    if "scores" not in study.model_fields_set:
        yield "There is no score. Give `genotypes`, or name a column: `scores: {mine: {column: prs}}`."
    elif names := [name for name, score in study.scores.items() if not score.column]:
        yield f"The score '{names[0]}' requires `genotypes`. Name them, or remove the score."
    if study.reference:
        yield "`reference` requires `genotypes`. Name them, or remove `reference`."
    if study.pcs:
        yield "`pcs` are computed from `genotypes`. Name them, or list precomputed PCs in `covariates`."


def _check_score_traits(study: Study) -> Iterator[str]:
    for name, score in study.scores.items():
        for trait in score.traits or ():
            if trait not in study.traits:
                hint = suggest_name(trait, study.traits)
                yield f"The score '{name}' is for '{trait}', which is not in `traits`.{hint}"
    for trait in study.traits:
        if not study.get_scores(trait):
            yield f"The trait '{trait}' has no score. Add it to a score's `traits`, or remove it."
    names = [name for name, score in study.scores.items() if score.is_fitted_in_cohort or score.column]
    if names and not study.traits:
        yield (
            f"The score '{names[0]}' requires a trait. Add `traits`, or use only scores that require none: "
            "`weights`, or `sumstats` with `method: bayes` or with `p` and `r2` fixed."
        )


def _check_names(study: Study) -> Iterator[str]:
    """Letter case is ignored, as it is by the file systems of many laptops."""
    columns = [get_score_column(trait, score) for trait, score in study.pairs]
    for names in (list(study.traits), list(study.scores), columns):
        counts = Counter(to_file_name(name).casefold() for name in names)
        if duplicates := [name for name in names if counts[to_file_name(name).casefold()] > 1]:
            yield f"'{duplicates[0]}' and '{duplicates[1]}' would be written to the same file. Rename one."
            return
    if any(not name.strip() or not name.isprintable() for name in (*study.traits, *study.scores)):
        yield "The name of a trait or a score is empty, or contains a tab or a line break. Rename it."
