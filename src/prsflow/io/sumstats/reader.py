"""Open a summary statistics file: resolve its columns and metadata, and iterate over its rows."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prsflow.core.errors import InputError
from prsflow.io.external import (
    Batch,
    ExternalFile,
    find_columns,
    has_location,
    parse_genome_build,
    parse_id_alleles,
    resolve_overrides,
    to_alias,
)
from prsflow.io.sumstats.formats import (
    COMMON_ALIASES,
    CUSTOM_FORMAT,
    FORMATS,
    FREQUENCY_ALIASES,
    PAN_UKB,
    PGC_VCF,
    ROLES,
    detect_format,
    get_pan_ukb_aliases,
)
from prsflow.io.sumstats.metadata import SummaryStatisticsInput, read_metadata
from prsflow.io.tables.dialect import detect_dialect

EFFECT_ROLES = ("beta", "odds_ratio", "hazard_ratio", "z")
P_VALUE_ROLES = ("p", "neg_log10_p", "log10_p")
VCF_FIELD_ROLES = {
    "ES": "beta",
    "SE": "standard_error",
    "LP": "neg_log10_p",
    "AF": "frequency",
    "SS": "n",
    "NC": "n_cases",
    "EZ": "z",
}
_ALLELE_ROLES = ("effect_allele", "other_allele")
_BASES_BY_NUMERAL = {"1": "A", "2": "C", "3": "G", "4": "T"}
_HEADER_ALIASES = frozenset(
    " ".join([COMMON_ALIASES["id"], *(sumstats_format.effect_allele for sumstats_format in FORMATS)]).split()
)


def open_sumstats(sumstats: SummaryStatisticsInput) -> ExternalFile:
    """Parse the header, the metadata file and the first batch of rows.

    The result's metadata has `ambiguous_alleles` if the data must confirm which allele carries the effect.
    """
    path = Path(sumstats.path)
    header_aliases = _HEADER_ALIASES | {to_alias(name) for name in sumstats.columns.values() if name}
    dialect = detect_dialect(path, lambda name: to_alias(name) in header_aliases)
    header = dialect.column_names
    sumstats_format, overrides = (
        detect_format(header) or CUSTOM_FORMAT,
        resolve_overrides(path, header, sumstats.columns, ROLES),
    )
    aliases = sumstats_format.aliases
    if sumstats_format is PAN_UKB:
        aliases |= get_pan_ukb_aliases(header, overrides.get("beta"))
    columns = find_columns(header, aliases)
    if sumstats_format.name == "PGC daner":
        columns["frequency"] = next(name for name in header if to_alias(name).startswith("frq_u_"))
    if sumstats_format.name == "GWAS-VCF" and len(header) == 10:
        columns["study"] = header[9]
    metadata = {"scale": sumstats_format.scale} if sumstats_format.scale else {}
    if sumstats_format.is_ambiguous and "effect_allele" not in overrides:
        metadata["ambiguous_alleles"] = "true"
        if "other_allele" in overrides:  # The two columns can then not be swapped.
            del columns["effect_allele"]
    file = ExternalFile(
        path, dialect, sumstats_format.name, _apply_overrides(columns, overrides), metadata=metadata
    )
    _validate_columns(file)
    return _infer_from_first_batch(_add_sidecar_metadata(_add_header_metadata(file)))


def swap_allele_columns(file: ExternalFile) -> ExternalFile:
    """Return `file` with the other allele as the effect allele, to which the frequency then refers."""
    swapped = {"effect_allele": file.columns["other_allele"], "other_allele": file.columns["effect_allele"]}
    return replace(file, columns={**file.columns, **swapped})


def iter_sumstats_batches(file: ExternalFile) -> Iterator[Batch]:
    """Yield batches with one column per role, unpacking VCF fields and deriving implicit alleles."""
    for batch in file.iter_batches():
        if "format" in batch:
            batch |= _unpack_vcf_fields(batch["format"], batch["study"])
        if file.columns["effect_allele"] == file.columns.get("id"):
            batch["other_allele"], batch["effect_allele"] = parse_id_alleles(batch["id"])
        if "numeric_alleles" in file.metadata:
            for role in batch.keys() & {*_ALLELE_ROLES, "ref", "alt"}:
                indices = pc.index_in(batch[role], pa.array(list(_BASES_BY_NUMERAL)))
                batch[role] = pc.coalesce(
                    pa.array(list(_BASES_BY_NUMERAL.values())).take(indices), batch[role]
                )
        if "other_allele" not in batch and {"ref", "alt"} <= batch.keys():
            is_ref = pc.equal(pc.ascii_upper(batch["effect_allele"]), pc.ascii_upper(batch["ref"]))
            batch["other_allele"] = pc.if_else(is_ref, batch["alt"], batch["ref"])
        yield batch


def _infer_from_first_batch(file: ExternalFile) -> ExternalFile:
    """Detect what the header does not declare: alleles coded 1 to 4, and an NEFF that is half the size."""
    batch = next(iter_sumstats_batches(file))
    if file.file_format == PGC_VCF.name and {"n_effective", "n_cases", "n_controls"} <= batch.keys():
        size, cases, controls = (
            file.parse_numbers(batch, role) for role in ("n_effective", "n_cases", "n_controls")
        )
        if not (size * (cases + controls) > 0.505 * 4 * cases * controls).any():
            columns = {"half_" * (role == "n_effective") + role: name for role, name in file.columns.items()}
            file = replace(file, columns=columns)
    alleles = {
        allele for role in batch.keys() & set(_ALLELE_ROLES) for allele in pc.unique(batch[role]).to_pylist()
    }
    # 1 and 2 alone denote the minor and the major allele, and not A and C.
    if alleles & {"3", "4"} and not {allele.upper() for allele in alleles} & set("ACGT"):
        file = replace(file, metadata={**file.metadata, "numeric_alleles": "true"})
    return file


def _apply_overrides(detected: dict[str, str], overrides: dict[str, str]) -> dict[str, str]:
    """An overriding column loses its detected role, and an effect or p-value replaces its other forms."""
    assigned_roles = {role for role, name in overrides.items() if name}
    replaced_roles = {
        role for roles in (EFFECT_ROLES, P_VALUE_ROLES) if assigned_roles & set(roles) for role in roles
    }
    columns = {
        role: name
        for role, name in detected.items()
        if role in ("ref", "alt", "minor_allele")
        or (name not in overrides.values() and role not in replaced_roles)
    }
    if "id" in detected and overrides.get("effect_allele") == detected["id"]:
        columns["id"] = detected["id"]
    if "effect_allele" in detected and overrides.get("id") == detected["effect_allele"]:
        columns["effect_allele"] = detected["effect_allele"]
    if "frequency" in overrides:
        columns.pop("minor_frequency", None)
    if "effect_allele" in detected and overrides.get("effect_allele") == detected.get("other_allele", 0):
        columns["other_allele"] = detected["effect_allele"]
        if to_alias(columns.get("frequency", "")) not in FREQUENCY_ALIASES.split():
            columns.pop("frequency", None)
    return {role: name for role, name in (columns | overrides).items() if name}


def _validate_columns(file: ExternalFile) -> None:
    roles = file.columns.keys()
    if "minor_allele" in roles and file.columns["minor_allele"] == file.columns.get("effect_allele"):
        raise InputError(
            f"{file.describe_column('minor_allele')} is not the effect allele: in Neale lab files, beta "
            "is per ALT allele of the chr:pos:ref:alt ID. Remove `effect_allele` from `columns`."
        )
    requirements = {
        "the effect allele, which is never guessed": (
            "effect_allele" in roles,
            "effect_allele: NAME, other_allele: NAME",
        ),
        "the variant ID or position": (
            has_location(file.columns),
            "id: NAME, chromosome: NAME, position: NAME",
        ),
        "the effect size (beta, odds ratio, hazard ratio or z)": (
            roles & {*EFFECT_ROLES, "format"},
            "beta: NAME",
        ),
        "the precision (p-value, standard error or z)": (
            roles & {*P_VALUE_ROLES, "standard_error", "z", "format"},
            "p: NAME",
        ),
        "the study, as the GWAS-VCF does not have exactly one": (
            "format" not in roles or "study" in roles,
            "study: NAME",
        ),
    }
    errors = [
        f"{file.path}: no column is recognised as {description}. Add `columns: {{{example}}}` to the score."
        for description, (is_satisfied, example) in requirements.items()
        if not is_satisfied
    ]
    if errors:
        raise InputError(
            *errors, f"The columns of {file.path} are: {', '.join(file.dialect.column_names[:40])}."
        )


def _add_header_metadata(file: ExternalFile) -> ExternalFile:
    """Add the case and control counts, effect scale and genome build that the header declares."""
    text = "\n".join([*file.dialect.preamble, *file.dialect.column_names])
    patterns = {"n_cases": r"(?:FRQ_A_|TotalCases=)(\d+)", "n_controls": r"(?:FRQ_U_|TotalControls=)(\d+)"}
    counts_by_role = {role: re.findall(pattern, text, re.IGNORECASE) for role, pattern in patterns.items()}
    metadata = {
        **file.metadata,
        **{role: counts[0] for role, counts in counts_by_role.items() if len(counts) == 1},
    }
    has_cases = any(re.match("af_(alt_)?cases", to_alias(name)) for name in file.dialect.column_names)
    if file.file_format in ("FinnGen", PAN_UKB.name) and has_cases:
        metadata["scale"] = "log_ratio"
    assembly = re.search(r"^##(?:contig=.*assembly|genomeReference)=(.*)", text, re.MULTILINE)
    genome_build = parse_genome_build(assembly[1]) if assembly else None
    return replace(file, metadata=metadata, genome_build=genome_build)


def _add_sidecar_metadata(file: ExternalFile) -> ExternalFile:
    """Add the genome build, coordinate system and sample sizes from the GWAS-SSF metadata file, if any."""
    sidecar = read_metadata(file.path)
    if sidecar is None:
        return file
    return replace(
        file,
        genome_build=parse_genome_build(sidecar.genome_assembly),
        position_offset=int(sidecar.is_zero_based),
        metadata={**file.metadata, **{role: str(size) for role, size in sidecar.sample_sizes.items()}},
    )


def _unpack_vcf_fields(formats: pa.Array, sample_column: pa.Array) -> Batch:
    """Split a VCF sample column by role. Each row has its own FORMAT, and may omit trailing fields."""
    encoded_formats = formats.dictionary_encode()
    key_lists = [text.split(":") for text in encoded_formats.dictionary.to_pylist()]
    fields = pc.split_pattern(sample_column, ":")
    offsets = fields.offsets.to_numpy()
    batch = {}
    for key, role in VCF_FIELD_ROLES.items():
        index_by_format = np.array([keys.index(key) if key in keys else -1 for keys in key_lists], np.int64)
        if (index_by_format >= 0).any():
            field_indices = index_by_format[encoded_formats.indices.to_numpy()]
            is_absent = (field_indices < 0) | (field_indices >= np.diff(offsets))
            value_indices = pa.array(offsets[:-1] + field_indices, mask=is_absent)
            batch[role] = fields.values.take(value_indices).fill_null("")
    return batch
