"""`prsflow init`: classify the given files, and render a commented config for them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from prsflow.config.template.column_roles import ColumnRoles, infer_column_roles
from prsflow.domain.results import ValidationReport
from prsflow.io.genotypes.paths import FORMATS, expand_paths
from prsflow.io.phenotypes.ids import FAMILY_ID_NAMES, ID_NAMES, find_column, find_id_column, is_id_name
from prsflow.io.tables.cells import is_number
from prsflow.io.tables.dialect import TableDialect, detect_dialect
from prsflow.io.tables.streams import open_binary
from prsflow.io.tables.text import normalize_column_name
from prsflow.stats.outcome_families import QUANTITATIVE, get_family

SIDECAR_SUFFIXES = (".bim", ".fam", ".pvar", ".pvar.zst", ".psam")
IGNORED_SUFFIXES = (".sample", ".tbi", ".csi", ".bgi", ".log", ".nosex", ".md5", ".yaml", ".yml")
ALLELE_COLUMNS = (
    "effect_allele",
    "hm_effect_allele",
    "a1",
    "allele1",
    "ea",
    "alt",
    "tested_allele",
    "risk_allele",
)
VARIANT_COLUMNS = (
    "snp",
    "rsid",
    "rsids",
    "variant_id",
    "markername",
    "chr",
    "chrom",
    "chromosome",
    "chr_name",
    "beta",
)
STATISTIC_PATTERN = (
    r"^(se|sebeta|std_?err|standard_error|log\(or\)_se|z|z_?score|p|p_?val(ue)?|log10p|mlogp|p_bolt.*)$"
)
KEEP_PATTERN, REMOVE_PATTERN = r"keep|includ", r"withdr|remov|exclu|^w\d+_"


@dataclass
class FileRoles:
    """Input files by role. `id_lists` is keyed by the setting, `keep` or `remove`."""

    genotypes: list[Path] = field(default_factory=list)
    tables: dict[Path, TableDialect] = field(default_factory=dict)
    weights: dict[Path, TableDialect] = field(default_factory=dict)
    sumstats: list[Path] = field(default_factory=list)
    id_lists: dict[str, Path] = field(default_factory=dict)
    unclassified: list[Path] = field(default_factory=list)


def classify_files(paths: Sequence[Path]) -> FileRoles:
    files, report = FileRoles(), ValidationReport()
    for path in sorted(set(paths), key=_get_natural_sort_key):
        with report.collect_errors():
            _classify_file(path, files)
    report.raise_errors()
    return files


def _get_natural_sort_key(path: Path) -> list[str]:
    """Return a key that sorts chr2 before chr10."""
    return [token.zfill(12) if token.isdigit() else token for token in re.split(r"(\d+)", str(path))]


def _classify_file(path: Path, files: FileRoles) -> None:
    if path.name.endswith(IGNORED_SUFFIXES):
        return
    is_prefix = not path.exists() and ("{chrom}" in str(path) or any(path.parent.glob(f"{path.name}.*")))
    if path.name.endswith((".vcf", ".vcf.gz")) and not is_prefix and _is_gwas_vcf(path):
        files.sumstats.append(path)
    elif is_prefix or path.name.endswith((*FORMATS, *SIDECAR_SUFFIXES)):
        files.genotypes += [match for match in expand_paths([str(path)]) if match not in files.genotypes]
    else:
        _classify_table(
            path,
            detect_dialect(
                path, lambda name: is_id_name(name) or normalize_column_name(name) in ALLELE_COLUMNS
            ),
            files,
        )


def _is_gwas_vcf(path: Path) -> bool:
    with open_binary(path) as file:
        return b"##FORMAT=<ID=ES," in file.read(2**20)


def _classify_table(path: Path, dialect: TableDialect, files: FileRoles) -> None:
    names = dialect.column_names
    is_headerless_weights = len(names) == 3 and re.fullmatch("[ACGTacgt]+", names[1]) and is_number(names[2])
    has_values = any(not find_column([name], ID_NAMES + FAMILY_ID_NAMES) for name in names)
    role = (
        "remove"
        if re.search(REMOVE_PATTERN, path.name, re.I)
        else "keep"
        if re.search(KEEP_PATTERN, path.name, re.I)
        else ""
    )
    if is_headerless_weights or find_column(names, ("effect_weight", "dosage_1_weight")):
        files.weights[path] = dialect
    elif find_column(names, ALLELE_COLUMNS) and find_column(names, VARIANT_COLUMNS):
        if any(re.search(STATISTIC_PATTERN, normalize_column_name(name)) for name in names):
            files.sumstats.append(path)
        else:
            files.weights[path] = dialect
    elif role and role not in files.id_lists and len(names) <= 2:
        files.id_lists[role] = path
    elif has_values and len(names) > 1 and (find_id_column(names) or len(names) > 2):
        files.tables[path] = dialect
    else:
        files.unclassified.append(path)


INTRODUCTION = """\
# A prsflow study. Read each line marked "Guess", then:
#   prsflow check THIS_FILE
#   prsflow run THIS_FILE
# Relative paths start at the working directory.
"""
EXAMPLE_ROLES = ColumnRoles(covariates=["age", "sex"], traits={"height": {"type": QUANTITATIVE.name}})


def render_config_template(paths: Sequence[Path]) -> str:
    """Return a config that runs unedited if `paths` constitute a study, or an example if `paths` is empty."""
    files = classify_files(paths)
    id_column = _infer_id_column(files)
    roles = infer_column_roles(files.tables, id_column) if paths else EXAMPLE_ROLES
    tables = list(files.tables)
    if not paths:
        files.genotypes, tables = [Path("data/cohort.bed")], [Path("data/phenotypes.tsv")]
    sections = [
        ["output: results/study", "seed: 1"],
        _render_genotypes(files),
        _render_samples(files, tables, id_column),
        _render_covariates(files, roles),
        _render_traits(roles),
        _render_scores(files, roles),
        _render_evaluation(files, roles),
    ]
    return "\n".join([INTRODUCTION, *("\n".join(lines) + "\n" for lines in sections)])


def _format_value(value: Any) -> str:
    """Format `value` as flow-style YAML, quoting strings that would be parsed as another type."""
    text = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=2**30)
    return text.strip()[1:-1]


def _render_paths(key: str, paths: Sequence[Path]) -> list[str]:
    if len(paths) == 1:
        return [f"{key}: {_format_value(str(paths[0]))}"]
    return [f"{key}:", *(f"  - {_format_value(str(path))}" for path in paths)]


def _summarize_names(names: Sequence[Any]) -> str:
    suffix = f" and {len(names) - 8:,} more" if len(names) > 8 else ""
    return " ".join(", ".join(map(str, names[:8])).split()) + suffix


def _infer_id_column(files: FileRoles) -> str | None:
    """Return the first column of a table that must be joined and has no recognised ID column."""
    needs_ids = files.genotypes or files.id_lists or len(files.tables) > 1
    headers_without_id = [
        dialect.column_names for dialect in files.tables.values() if not find_id_column(dialect.column_names)
    ]
    return next(filter(None, headers_without_id[0])) if needs_ids and headers_without_id else None


def _render_genotypes(files: FileRoles) -> list[str]:
    if not files.genotypes:
        return [
            "# genotypes: data/cohort.bed  # Or .pgen, .bgen, .vcf.gz, .bcf; {chrom} stands for 1, 2, ..."
        ]
    return [*_render_paths("genotypes", files.genotypes), "# genome_build: GRCh38  # Or GRCh37."]


def _render_samples(files: FileRoles, tables: Sequence[Path], id_column: str | None) -> Iterator[str]:
    yield from _render_paths("samples", tables) if tables else ["# samples: data/phenotypes.tsv"]
    if id_column:
        yield f"id_column: {_format_value(id_column)}  # Guess: the first column."
    for key, path in files.id_lists.items():
        yield f"{key}: {_format_value(str(path))}  # Guess, from the file's name."
    if "remove" not in files.id_lists:
        yield "# remove: data/withdrawn.txt  # IDs to exclude. `keep` does the opposite."
    if files.unclassified:
        yield f"# Not used, because their role is unknown: {_summarize_names(files.unclassified)}"


def _render_covariates(files: FileRoles, roles: ColumnRoles) -> Iterator[str]:
    if roles.missing_values:
        yield f"missing_values: {_format_value(roles.missing_values)}  # Guess, from the values."
    covariates = roles.covariates + ([] if files.genotypes else roles.pcs)
    if covariates:
        yield f"covariates: {_format_value(covariates)}  # Guess, from the names."
    else:
        yield "# covariates: [age, sex]"
    if roles.categorical:
        yield f"categorical: {_format_value(roles.categorical)}  # Guess: these numbers are codes."
    else:
        yield "# categorical: [centre]  # Covariates whose numbers are codes."
    if files.genotypes:
        yield "pcs: 10  # Computed from the genotypes, which should span the genome; 0 for none."
    if files.genotypes and roles.pcs:
        yield f"# For existing PCs, set `pcs: 0` and add them to `covariates`: {_summarize_names(roles.pcs)}"


def _render_traits(roles: ColumnRoles) -> Iterator[str]:
    if not roles.traits:
        yield "# With no traits, scores are computed but not evaluated."
        yield "# traits:\n#   height: {type: quantitative}\n#   t2d: {type: binary}"
    else:
        yield "# Guess, from the values. Delete any that is not an outcome, or move it to `covariates`."
        yield "traits:"
    for name, settings in roles.traits.items():
        yield f"  {_format_value(name)}:"
        for key, value in settings.items():
            comment = "  # Guess: negative times are prevalent cases." if key == "exclude_prevalent" else ""
            yield f"    {key}: {_format_value(value)}{comment}"
        if "prevalence" in get_family(settings["type"]).setting_keys:
            yield "    # prevalence:  # In the population, not this sample. For liability R2 and risk."
    if roles.unused:
        yield f"# Columns not used: {_summarize_names(roles.unused)}"


def _render_scores(files: FileRoles, roles: ColumnRoles) -> Iterator[str]:
    scores = [
        *(
            (_infer_score_name(path, dialect.preamble), {"weights": str(path)})
            for path, dialect in files.weights.items()
        ),
        *(
            (_infer_score_name(path, ()), {"method": "bayes", "sumstats": str(path)})
            for path in files.sumstats
        ),
        *((name, {"column": name}) for name in roles.scores if roles.traits),
    ]
    if not scores:
        if files.genotypes:
            yield "# Without `scores`, prsflow runs a GWAS and fits three: ensemble, bayes and ct."
        else:
            yield "# No score was found. Name its column, or give `genotypes`."
        yield "# scores:\n#   mine: {column: prs}\n#   published: {weights: PGS000001}"
        return
    yield "# `overlap` is the sample overlap with a score's training data: none, unknown, or a file of IDs."
    yield "scores:"
    used_names: set[str] = set()
    for name, settings in scores:
        while normalize_column_name(name) in used_names:
            name += "_2"
        used_names.add(normalize_column_name(name))
        yield f"  {_format_value(name)}:"
        yield from (f"    {key}: {_format_value(value)}" for key, value in settings.items())
        yield "    overlap: unknown"
        if "sumstats" in settings:
            yield "    # n:  # The effective sample size, if the file does not give it."
        if len(roles.traits) > 1:
            yield f"    # traits: {_format_value(list(roles.traits)[:1])}  # Default: every trait."
    if files.genotypes and roles.traits:
        yield "  # own: {method: bayes}  # Also fit a score on a GWAS of this cohort."


def _infer_score_name(path: Path, preamble: Sequence[str]) -> str:
    ids = [match[1] for line in preamble if (match := re.fullmatch(r"#pgs_id=(PGS\d+)\s*", line))]
    return ids[0] if ids else path.name.split(".")[0] or "score"


def _render_evaluation(files: FileRoles, roles: ColumnRoles) -> Iterator[str]:
    if roles.splits and roles.traits:
        yield f"split: {_format_value({'column': roles.splits[0]})}  # Guess: a predefined split."
    elif files.genotypes:
        yield "# split: {target: 0.2, tuning: 0.1}  # For a fitted score. For a small cohort: {folds: 5}"
    if roles.groups and roles.traits:
        yield f"groups: {_format_value(roles.groups)}  # Guess. Scores are also evaluated within each level."
    else:
        yield "# groups: [ancestry, sex]  # Also evaluate within each level."
    yield "bootstrap: {replicates: 1000}"
