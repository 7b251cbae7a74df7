"""Resolve a `genotypes` setting to files. Standard library only: the Snakefile imports this module."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from prsflow.core.errors import InputError

FORMATS = {
    ".bed": "plink1",
    ".pgen": "pgen",
    ".bgen": "bgen",
    ".vcf.gz": "vcf",
    ".vcf.bgz": "vcf",
    ".vcf": "vcf",
    ".bcf": "vcf",
}
"""The format of each extension."""

_TRANSCODED_FORMATS = {"bgen", "vcf"}
_EXTENSIONS_BY_SIDECAR = {
    ".bim": ".bed",
    ".fam": ".bed",
    ".pvar": ".pgen",
    ".pvar.zst": ".pgen",
    ".psam": ".pgen",
    ".sample": ".bgen",
}
_STANDARD_NAMES = [*map(str, range(100)), "X", "PAR1", "PAR2", "XY", "Y", "MT", "M", "Z", "W"]
_DERIVED_NAME = re.compile(r"(chr)?(\d+|X|Y|XY|MT?)[._-]")  # As in chr1_filtered, beside chr1.
_CONSUMER_HEADER = re.compile(
    rb'^#? ?"?rsid"?[\t,]"?chromosome"?[\t,]"?position', re.IGNORECASE | re.MULTILINE
)
_AUTOSOME_CODES = range(1, 23)
_MIN_GENOME_WIDE_FILES = 12


def expand_paths(patterns: Sequence[str]) -> list[Path]:
    """Return the genotype files that match `patterns`, with `{chrom}` expanded in chromosome order."""
    paths = [path for pattern in patterns for path in _expand_pattern(pattern)]
    validate_unique_paths(paths)
    return paths


def get_format(path: Path) -> str:
    for extension, name in FORMATS.items():
        if path.name.endswith(extension):
            return name
    if path.is_file():
        _reject_consumer_file(path)
    raise InputError(f"{path} is not a genotype file: its name must end in one of {', '.join(FORMATS)}.")


def requires_transcoding(path: Path) -> bool:
    """Return True if the file is transcoded to a genotype cache once per study, and not read directly."""
    return get_format(path) in _TRANSCODED_FORMATS


def get_sidecar_paths(path: Path) -> list[Path]:
    """Return the text files that accompany a genotype file: the variant table, then the sample table."""
    match get_format(path):
        case "plink1":
            return [_find_sidecar(path, ".bim"), _find_sidecar(path, ".fam")]
        case "pgen":
            return [_find_sidecar(path, ".pvar", ".pvar.zst", ".bim"), _find_sidecar(path, ".psam", ".fam")]
        case "bgen":
            return _find_sample_file(path)
    return []


def validate_unique_paths(paths: Sequence[Path]) -> None:
    paths_by_target: dict[Path, Path] = {}
    for path in paths:
        if (target := path.resolve()) in paths_by_target:
            raise InputError(
                f"{paths_by_target[target]} and {path} are the same genotype file, so its variants would be "
                "counted twice. List it once."
            )
        paths_by_target[target] = path


def _reject_consumer_file(path: Path) -> None:
    with path.open("rb") as file:
        if _CONSUMER_HEADER.search(file.read(2**16)):
            raise InputError(
                f"{path} is a consumer raw-data file, as from 23andMe or AncestryDNA, which does not name "
                "both alleles of a site. Convert it to VCF against the reference genome of its build "
                f"(usually GRCh37): bcftools convert --tsv2vcf {path.name} -f GRCh37.fa -s SAMPLE -Oz -o "
                "sample.vcf.gz. That expects 23andMe's four tab-delimited columns, with both alleles in the "
                "last."
            )


def _find_sidecar(path: Path, *extensions: str) -> Path:
    for extension in extensions:
        if path.with_suffix(extension).is_file():
            return path.with_suffix(extension)
    raise InputError(
        f"{path.with_suffix(extensions[0])} is missing, and is required to read {path.name}. "
        "Copy or link it to that path."
    )


def _find_sample_file(path: Path) -> list[Path]:
    """Return the .sample file of the same stem or, without embedded IDs, the only one of a related stem.

    UK Biobank pairs ukb_c1.bgen with ukb_c1_s487395.sample, and cohort.sample often serves cohort_chr1.bgen.
    """
    if path.with_suffix(".sample").is_file():
        return [path.with_suffix(".sample")]
    with path.open("rb") as file:
        file.seek(int.from_bytes(file.read(8)[4:], "little"))
        if int.from_bytes(file.read(4), "little") >> 31:
            return []
    candidates = [
        candidate
        for candidate in path.parent.glob("*.sample")
        if _has_prefix(path.stem, candidate.stem) or _has_prefix(candidate.stem, path.stem)
    ]
    return candidates if len(candidates) == 1 else []


def _has_prefix(stem: str, prefix: str) -> bool:
    return stem.startswith((f"{prefix}_", f"{prefix}.", f"{prefix}-"))


def _expand_pattern(pattern: str) -> list[Path]:
    if "{chrom}" in pattern:
        return _expand_chromosomes(pattern)
    if path := _find_file(pattern):
        return [path]
    if "*" in pattern:
        raise InputError(
            f"There is no genotype file at {pattern}. For several files, write {{chrom}} instead of *."
        )
    if Path(pattern).is_dir():
        raise InputError(
            f"{pattern} is a directory. Give the path of a genotype file, with {{chrom}} for several files."
        )
    if Path(pattern).exists() and not pattern.endswith(tuple(_EXTENSIONS_BY_SIDECAR)):
        get_format(Path(pattern))
    raise InputError(
        f"There is no genotype file at {pattern}. Give the path of a .bed, .pgen, .bgen, .vcf.gz or .bcf "
        f"file; relative paths start at {Path.cwd()}."
    )


def _expand_chromosomes(pattern: str) -> list[Path]:
    """Other names than the standard ones count only if they are the majority: `all` is not a chromosome."""
    spellings = _list_spellings(pattern)
    paths_by_chromosome: dict[str, Path] = {}
    for name in _STANDARD_NAMES:
        for spelling in (name, name.zfill(2), f"chr{name}"):
            if spelling in spellings and (path := _find_file(pattern.replace("{chrom}", spelling))):
                paths_by_chromosome.setdefault(name, path)
    standard_spellings = {form for name in _STANDARD_NAMES for form in (name, name.zfill(2), f"chr{name}")}
    names = [name for name in spellings - standard_spellings if not _DERIVED_NAME.match(name)]
    if len(names) > sum(map(str.isdecimal, paths_by_chromosome)) and len(names) > 1:
        for name in sorted(names, key=lambda name: re.sub(r"\d+", lambda match: match[0].zfill(20), name)):
            if path := _find_file(pattern.replace("{chrom}", name)):
                paths_by_chromosome[name] = path
    if not paths_by_chromosome:
        raise InputError(
            f"No genotype file matches {pattern}, with chromosome names substituted for {{chrom}}. "
            f"Relative paths start at {Path.cwd()}."
        )
    _validate_autosomes(pattern, [code for code in _AUTOSOME_CODES if str(code) in paths_by_chromosome])
    return list(paths_by_chromosome.values())


def _list_spellings(pattern: str) -> set[str]:
    """Return every text for which a file exists, when it is substituted for `{chrom}` in `pattern`."""
    first, *others = str(Path(pattern).expanduser()).split("{chrom}")
    expression = re.escape(first) + "([^/]+?)" + r"\1".join(map(re.escape, others))
    suffix = (
        "" if pattern.endswith((*FORMATS, *_EXTENSIONS_BY_SIDECAR)) else "|".join(map(re.escape, FORMATS))
    )
    names = glob.iglob("*".join(map(glob.escape, [first, *others])) + "*", include_hidden=True)  # noqa: PTH207
    return {match[1] for name in names if (match := re.fullmatch(f"{expression}(?:{suffix})", name))}


def _validate_autosomes(pattern: str, codes: list[int]) -> None:
    """Reject a gap in a genome-wide fileset: a missing file would silently lower every score's accuracy."""
    missing_names = [str(code) for code in range(1, max(codes, default=0)) if code not in codes]
    if missing_names and len(codes) >= _MIN_GENOME_WIDE_FILES:
        raise InputError(
            f"{pattern} has no file for chromosome {', '.join(missing_names)}. Add the missing files, or "
            "list the files explicitly to omit them."
        )


def _find_file(name: str) -> Path | None:
    """Return the genotype file identified by its path, by a sidecar's path, or by their common prefix."""
    candidates = [name] if name.endswith(tuple(FORMATS)) else [name + extension for extension in FORMATS]
    candidates += [
        name.removesuffix(sidecar) + extension
        for sidecar, extension in _EXTENSIONS_BY_SIDECAR.items()
        if name.endswith(sidecar)
    ]
    paths = [path for candidate in candidates if (path := Path(candidate).expanduser()).is_file()]
    if len(paths) > 1:
        raise InputError(
            f"{name} is ambiguous: it matches {' or '.join(map(str, paths))}. Add the extension."
        )
    return paths[0] if paths else None
