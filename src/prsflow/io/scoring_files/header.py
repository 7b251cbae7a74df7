"""Open a scoring file: assign roles to its columns, select a score, and determine the weights' scale."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from prsflow.core.arrays import Floats
from prsflow.core.errors import InputError
from prsflow.io.external import (
    EFFECT_ALLELE_ALIASES,
    LOCATION_ALIASES,
    OTHER_ALLELE_ALIASES,
    ExternalFile,
    find_columns,
    has_location,
    parse_genome_build,
    resolve_overrides,
    to_alias,
)
from prsflow.io.sumstats.formats import detect_format
from prsflow.io.tables.cells import is_number
from prsflow.io.tables.dialect import TableDialect, detect_dialect

OFFSET_KEY = "score_offset"
DOSAGE_ROLES = ("dosage_0_weight", "dosage_1_weight", "dosage_2_weight")
COMPLEX_ROLES = ("is_haplotype", "is_diplotype", "is_interaction")
_UNALIASED_ROLES = (*DOSAGE_ROLES, *COMPLEX_ROLES, "is_dominant", "is_recessive", "effect_type", "accession")
_ALIASES = {
    **LOCATION_ALIASES,
    "id": f"{LOCATION_ALIASES['id']} sid predictor name",
    "effect_allele": f"{EFFECT_ALLELE_ALIASES} a1 nt1 allele",
    "other_allele": f"{OTHER_ALLELE_ALIASES} reference_allele a2 a0 nt2",
    "frequency": "allelefrequency_effect effect_allele_frequency effect_allele_freq eaf",
    "harmonized_id": "hm_rsid",
    "inferred_allele": "hm_inferotherallele",
    **{role: role for role in _UNALIASED_ROLES},
}
_A1_FREQUENCY_ALIASES = {"frequency": "a1frq a1freq a1_freq a1_frq freq_a1 frq_a1"}
_HARMONIZED_ALIASES = {"chromosome": "hm_chr", "position": "hm_pos"}
_HEADER_ALIASES = frozenset(f"{LOCATION_ALIASES['id']} {_ALIASES['effect_allele']}".split())
_WEIGHT_ROLES = {
    "effect_weight": "effect_weight",
    "beta": "effect_weight",
    "odds_ratio": "odds_ratio",
    "hazard_ratio": "odds_ratio",
}
_OVERRIDE_ROLES = (*LOCATION_ALIASES, "effect_allele", "other_allele", *_WEIGHT_ROLES, "frequency", "score")
_ROLES_BY_COLUMN_COUNT = {
    3: ("id", "effect_allele", "effect_weight"),  # The input of `plink --score`.
    4: ("id", "effect_allele", "other_allele", "effect_weight"),
    6: ("chromosome", "id", "position", "effect_allele", "other_allele", "effect_weight"),  # From PRS-CS.
}

_RATIO_ALIASES = ("or", "odds_ratio", "hr", "hazard_ratio")
_MARGINAL_ALIASES = ("beta", "raw_beta", "effect", "b")  # Beside other weights, these are the GWAS's effects.
_POSTERIOR_PATTERN = r".*(ldpred|lassosum|sbayes|prs_?cs|post).*|beta_(auto|inf|grid).*|a1effect"
_WEIGHT_PATTERN = r"(.*_)?(beta|effect|weight|score|pgs|prs|model|log_?or|log_odds)s?\d*(_.*)?|b"
_NON_WEIGHT_PATTERN = (
    r"(.*_)?(p|p_?val(ue)?|.*log_?10_?p|se|sd|std_?err(or)?|error|var|z|n|info|maf|e?af|.*fre?q.*|allele|type|id"
    r"|name|ci|lower|upper|pip|postp|prob.*|imputation|quality|last)(_.*)?"
)
_RATIO_TYPE_PATTERN = r"or|hr|rr|(odds?|hazards?|risk)_?ratios?(_[oh]r)?|[oh]r_(odds|hazard)_ratio"
_MIN_RATIO_MEDIAN, _MAX_LOG_RATIO_MEDIAN = 0.8, 0.5


@dataclass(frozen=True)
class ScoringFile(ExternalFile):
    """A file with one score selected: by a column if `has_column_per_score`, or by its `accession` value."""

    has_column_per_score: bool = False
    accession: str | None = None

    @property
    def offset(self) -> float:
        """The constant that an exported file adds to every sample's score."""
        text = self.metadata.get(OFFSET_KEY, "0").replace(",", ".")
        if not is_number(text):
            raise InputError(f"{self.path}: #{OFFSET_KEY} is '{text[:60]}', not a number. Correct it.")
        return float(text)


def list_scores(path: Path, overrides: Mapping[str, str]) -> list[str]:
    """Return the names that `columns: {score: NAME}` can select; none if the file holds a single score."""
    return [] if "score" in overrides else _list_score_names(*_assign_roles(path, overrides))


def open_scoring_file(path: Path, overrides: Mapping[str, str]) -> ScoringFile:
    """Parse the header and inspect the first weights. `overrides` is the score's `columns` setting."""
    file, weight_names = _assign_roles(path, overrides)
    score_names, selected = _list_score_names(file, weight_names), overrides.get("score")
    if (score_names or selected) and selected not in score_names:
        if not score_names:
            raise InputError(f"{path} holds a single score. Remove `score` from `columns`.")
        raise InputError(
            f"{path} holds {len(score_names)} scores ({', '.join(score_names[:20])}). "
            f"Select one, as in {_format_setting('score', score_names[0])}."
        )
    if selected and len(weight_names) > 1:
        file, weight_names = replace(file, has_column_per_score=True), [selected]
    elif selected:
        file = replace(file, accession=selected)
    if not weight_names:
        return file
    role = "odds_ratio" if _has_ratios(file, weight_names[0]) else "effect_weight"
    return replace(file, columns={**file.columns, role: weight_names[0]})


def _format_setting(role: str, name: str) -> str:
    return f"`columns: {{{role}: {name}}}` (--columns '{role}={name}')"


def _assign_roles(path: Path, overrides: Mapping[str, str]) -> tuple[ScoringFile, list[str]]:
    """Return the file and, unless `overrides` names the weight column, the columns that hold weights."""
    overrides = {role: name for role, name in overrides.items() if role != "score"}
    header_aliases = _HEADER_ALIASES | {to_alias(name) for name in overrides.values() if name}
    dialect = detect_dialect(path, lambda name: to_alias(name) in header_aliases)
    entries = (re.match(r'"?#(\w+)=(.*)', line) for line in dialect.preamble)
    metadata = {entry[1].lower(): entry[2].strip(' \t,;"') for entry in entries if entry}
    dialect, columns = _detect_columns(dialect)
    header = dialect.column_names
    harmonized_columns = find_columns(header, _HARMONIZED_ALIASES)
    if harmonized_columns.keys() == _HARMONIZED_ALIASES.keys():
        columns |= harmonized_columns
        file_format, build_key = "a harmonised PGS Catalog file", "hmpos_build"
    elif "effect_weight" in map(to_alias, header) or DOSAGE_ROLES[0] in columns:
        file_format, build_key = "a PGS Catalog scoring file", "genome_build"
    else:
        file_format, build_key = "plain weights", "genome_build"

    if "effect_allele" not in overrides and to_alias(columns.get("effect_allele", "")) == "a1":
        _validate_a1_effect(path, header)
    positional_weight = columns.pop("effect_weight", None)
    columns = _apply_overrides(columns, resolve_overrides(path, header, overrides, _OVERRIDE_ROLES))
    weight_names = []
    if not columns.keys() & _WEIGHT_ROLES.keys():
        unassigned_names = [name for name in header if name not in columns.values()]
        weight_names = (
            [positional_weight] if positional_weight else _find_weight_columns(path, unassigned_names)
        )
    if columns.keys() >= set(DOSAGE_ROLES):
        weight_names = [name for name in weight_names if to_alias(name) == "effect_weight"]
    file_build = parse_genome_build(metadata.get(build_key, ""))
    file = ScoringFile(path, dialect, file_format, columns, file_build, metadata=metadata)
    _validate_columns(file, bool(weight_names))
    return file, weight_names


def _detect_columns(dialect: TableDialect) -> tuple[TableDialect, dict[str, str]]:
    """Assign roles by name, or by column order for plain weights. Only the latter assigns effect_weight."""
    header = dialect.column_names
    roles = _ROLES_BY_COLUMN_COUNT.get(sum(map(bool, header)), ())
    positional = dict(zip(roles, filter(None, header), strict=False))
    if roles and _is_data_row(positional):
        labels = [name and f"column {index + 1}" for index, name in enumerate(header)]
        return dialect.with_column_names(labels), dict(zip(roles, filter(None, labels), strict=True))
    columns = find_columns(header, _ALIASES)
    aliases = [to_alias(name) for name in header]
    if "a1effect" in aliases:  # In GCTB's output, Id is a row number.
        columns |= find_columns(header, {"id": "name"})
    if to_alias(columns.get("effect_allele", "")) == "a1":
        columns = find_columns(header, _A1_FREQUENCY_ALIASES) | columns
    if len(roles) == 3 and columns.items() <= positional.items():
        is_weight = not re.fullmatch(_NON_WEIGHT_PATTERN, to_alias(positional["effect_weight"]))
        if is_weight and not any(
            re.fullmatch(_WEIGHT_PATTERN, to_alias(positional[role])) for role in roles[:2]
        ):
            return dialect, positional
    return dialect, columns


def _validate_a1_effect(path: Path, header: Sequence[str]) -> None:
    """Reject a header under which A2 may be the effect allele: MungeSumstats's, or one with BETA_A2."""
    sumstats_format = detect_format(header)
    has_a2_statistic = any(re.search(r"(^|_)a2[a-z_]|[a-z]_?a2$", to_alias(name)) for name in header)
    if has_a2_statistic or (sumstats_format and sumstats_format.is_ambiguous):
        raise InputError(
            f"{path}: with these columns, the effect allele is A1 for some tools and A2 for others, such as "
            f"MungeSumstats. Set {_format_setting('effect_allele', 'NAME')} to A1 or A2."
        )


def _is_data_row(cells: dict[str, str]) -> bool:
    """Return whether the first line is a variant. Six cells must have the types that PRS-CS writes."""
    has_bases = re.fullmatch("[ACGT]+", cells["effect_allele"].upper()) is not None
    if len(cells) == 3:
        return has_bases or is_number(cells["effect_weight"])
    if len(cells) == 4:
        return has_bases and not is_number(cells["other_allele"]) and is_number(cells["effect_weight"])
    return has_bases and cells["position"].isdigit() and not cells["id"].isdigit()


def _apply_overrides(detected: dict[str, str], overrides: dict[str, str]) -> dict[str, str]:
    columns = {role: name for role, name in detected.items() if name not in overrides.values()}
    if "effect_allele" in detected and overrides.get("effect_allele") == detected.get("other_allele", 0):
        columns["other_allele"] = detected["effect_allele"]
        columns.pop("frequency", None)
    if "id" in overrides:
        columns.pop("harmonized_id", None)
    return {_WEIGHT_ROLES.get(role, role): name for role, name in (columns | overrides).items() if name}


def _find_weight_columns(path: Path, names: Sequence[str]) -> list[str]:
    """Return the columns that each hold a score. Raise `InputError` if some may be GWAS effects instead."""
    aliases = {name: to_alias(name) for name in names}
    if catalog_names := [name for name in names if aliases[name] == "effect_weight"]:
        return catalog_names[:1]
    candidates = [
        name
        for name, alias in aliases.items()
        if re.fullmatch(f"{_WEIGHT_PATTERN}|{_POSTERIOR_PATTERN}", alias)
        and not re.fullmatch(_NON_WEIGHT_PATTERN, alias)
    ]
    ratio_names = [name for name in names if aliases[name] in _RATIO_ALIASES]
    if not any(aliases[name] in (*_MARGINAL_ALIASES, "weight") for name in candidates):
        candidates += ratio_names  # Beside a beta, a ratio is the same effect on another scale.
    marginal_names = [name for name in candidates if aliases[name] in (*_MARGINAL_ALIASES, *_RATIO_ALIASES)]
    score_names = [name for name in candidates if name not in marginal_names]
    if score_names and all(re.fullmatch(_POSTERIOR_PATTERN, aliases[name]) for name in score_names):
        return score_names
    if marginal_names and len(candidates) > 1:
        raise InputError(
            f"{path}: the weights could be in any of the columns {', '.join(candidates[:20])}. "
            f"Select one, as in {_format_setting('effect_weight', candidates[-1])}."
        )
    return candidates


def _validate_columns(file: ScoringFile, has_weight_column: bool) -> None:
    roles = file.columns.keys()
    requirements = {
        "effect_allele": "effect_allele" in roles,
        "effect_weight": has_weight_column or roles & _WEIGHT_ROLES.keys() or roles >= set(DOSAGE_ROLES),
        "id": has_location(file.columns),
    }
    if missing_roles := [role for role, is_satisfied in requirements.items() if not is_satisfied]:
        raise InputError(
            f"{file.path} has no column {' and no column '.join(missing_roles)}. Its columns are: "
            f"{', '.join(file.dialect.column_names[:20])}. Name each missing one, as in "
            f"{_format_setting(missing_roles[0], 'NAME')}. `chromosome` and `position` can replace `id`."
        )


def _list_score_names(file: ScoringFile, weight_names: list[str]) -> list[str]:
    if len(weight_names) > 1:
        return weight_names
    if "accession" not in file.columns:
        return []
    accessions = {
        accession: None
        for batch in file.iter_batches(["accession"])
        for accession in batch["accession"].unique().to_pylist()
    }
    return list(accessions) if len(accessions) > 1 else []


def _has_ratios(file: ScoringFile, name: str) -> bool:
    """Return whether a column holds odds or hazard ratios. Raise `InputError` if that is uncertain.

    Many PGS Catalog files declare `weight_type=OR` and hold logarithms, so the values must agree.
    """
    is_ratio_name = to_alias(name) in _RATIO_ALIASES
    weight_type = to_alias(file.metadata.get("weight_type", ""))
    probe = replace(file, columns={"effect_weight": name})
    values = probe.parse_numbers(next(probe.iter_batches()), "effect_weight")
    values = values[np.isfinite(values) & (values != 0)]
    if not len(values) or values.min() < 0:
        return is_ratio_name
    median = np.median(values)
    if is_ratio_name:
        if median >= _MAX_LOG_RATIO_MEDIAN:
            return True
    elif re.fullmatch(_RATIO_TYPE_PATTERN, weight_type):
        if not _MAX_LOG_RATIO_MEDIAN <= median < _MIN_RATIO_MEDIAN and (values != 1).any():
            return bool(median >= _MIN_RATIO_MEDIAN)
    elif weight_type not in ("", "nr") or not _is_ratio_like(values):
        return False
    raise InputError(
        f"{probe.describe_column('effect_weight')}: all values are positive, with median {median:.3g}, so "
        f"they could be odds ratios or log odds. For ratios, set {_format_setting('odds_ratio', name)}. "
        f"To use the values as they are, set {_format_setting('effect_weight', name)}."
    )


def _is_ratio_like(positive_values: Floats) -> bool:
    """Ratios cluster near or above 1. Points, such as 0.5, 1 and 2, and unit weights are not ratios."""
    if len(positive_values) < 3:
        return False
    low, median = np.quantile(positive_values, [0.1, 0.5])
    has_points_only = np.all(positive_values % 0.25 == 0)
    return bool(low >= _MAX_LOG_RATIO_MEDIAN and _MIN_RATIO_MEDIAN <= median <= 2 and not has_points_only)
