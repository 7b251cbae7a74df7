"""Apply a stored model to genotype files and a table of covariates."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from prsflow.core.arrays import Integers
from prsflow.core.diagnostics import Diagnostic, SampleCount, create_info, create_warning
from prsflow.core.errors import InputError
from prsflow.domain.genotypes.blocks import Moments
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.settings import GenotypeOptions, SampleFilter, TraitSettings
from prsflow.harmonization.candidates import SAME_ORDER
from prsflow.harmonization.inputs import create_variant_filter, prepare_chains, read_scoring_sites
from prsflow.harmonization.keys import get_variant_index
from prsflow.harmonization.weights import match_scoring_file
from prsflow.io.genotypes.opening import open_with_temporary_cache
from prsflow.io.genotypes.paths import expand_paths, requires_transcoding
from prsflow.io.phenotypes.ids import compute_filter_mask, explain_id_mismatch, find_id_column
from prsflow.io.scoring_files.catalog import ScoringFileInput
from prsflow.io.tables.cells import to_string_array
from prsflow.io.tables.reading import read_text_table
from prsflow.io.tables.writing import write_table
from prsflow.prediction.application import AlignedGenotypes, apply_model
from prsflow.prediction.model import StoredModel, StoredScore


@dataclass(frozen=True)
class Predictions:
    """`table` has a row per sample and score, in the order of the genotypes and then of the model."""

    table: pd.DataFrame
    diagnostics: list[Diagnostic]


def predict_files(
    model: StoredModel,
    patterns: Sequence[str],
    samples: pd.DataFrame | None,
    *,
    genome_build: str | None,
    chains: Sequence[str],
    options: GenotypeOptions,
    threads: int,
) -> Predictions:
    """`samples` is from `read_covariates`. Withdrawn samples, which have negative IDs, get no row."""
    options = options.model_copy(update={"autosome_count": options.autosome_count or model.autosome_count})
    with tempfile.TemporaryDirectory(prefix="prsflow-") as directory:
        # As a scoring file, the variants meet the same matcher, liftover and site filter as any other.
        inputs, paths = [_write_variants(model, Path(directory, "model"), threads)], expand_paths(patterns)
        prepare_chains(inputs, paths, options, genome_build, chains)
        variant_filter = None
        if any(map(requires_transcoding, paths)):
            variant_filter = create_variant_filter(
                scoring_files=inputs, genome_build=genome_build, chains=chains
            )
        read_sites = partial(read_scoring_sites, inputs, genome_build, chains)
        with open_with_temporary_cache(patterns, threads, variant_filter, options, read_sites) as genotypes:
            aligned, diagnostics = _align_genotypes(
                model, genotypes, inputs[0], genome_build, chains, threads
            )
            sample_ids = genotypes.samples["IID"]
            table = apply_model(
                model, aligned, None if samples is None else _join_covariates(samples, sample_ids)
            )
    is_withdrawn = ~compute_filter_mask(SampleFilter(keep=None, remove=None, id_column=None), sample_ids)
    table = table[~np.repeat(is_withdrawn, len(model.scores))].reset_index(drop=True)
    return Predictions(table, [*genotypes.diagnostics, *diagnostics, *_summarize_reasons(table)])


def read_covariates(source: str | Path | pd.DataFrame, id_column: str | None = None) -> pd.DataFrame:
    """Return a table's cells as text, indexed by sample ID."""
    if isinstance(source, pd.DataFrame):
        label, table = "`samples`", source.astype("str").fillna("")
    else:
        label, table = str(source), read_text_table(source)
    if (name := find_id_column(list(table.columns), id_column)) is None:
        raise InputError(
            f"{label} has no column of sample IDs. Name it IID, or give its name as `id_column`."
        )
    table = table[table[name] != ""]
    if (is_duplicate := table[name].duplicated()).any():
        raise InputError(
            f"{label} has several rows for '{table[name][is_duplicate].iloc[0]}'. Keep one per sample."
        )
    table = table.set_index(name)
    table.attrs["label"] = label
    return table


def _join_covariates(samples: pd.DataFrame, sample_ids: pd.Series) -> pd.DataFrame:
    if not sample_ids.isin(samples.index).any():
        cause = explain_id_mismatch(to_string_array(sample_ids), to_string_array(samples.index.to_series()))
        raise InputError(
            f"{samples.attrs.get('label', '`samples`')} has none of the genotyped samples. {cause}"
        )
    return samples.reindex(sample_ids).fillna("").reset_index(drop=True)


def _write_variants(model: StoredModel, path: Path, threads: int) -> ScoringFileInput:
    variants, is_mapped = model.variants, model.variants["position"] > 0
    table = pd.DataFrame(
        {
            "rsID": variants["id"],
            "chr_name": variants["chromosome"].where(is_mapped, "0"),
            "chr_position": variants["position"].where(is_mapped, 1),
            "effect_allele": variants["effect_allele"],
            "other_allele": variants["other_allele"],
            "effect_weight": -1,
        }
    )
    preamble = (
        f"#format_version=2.0\n#genome_build={model.genome_build or 'NR'}\n#variants_number={len(table)}"
    )
    write_table(table, path, preamble=preamble, threads=threads)
    return ScoringFileInput(path=str(path), columns={}, min_coverage=0)


def _align_genotypes(
    model: StoredModel,
    genotypes: Genotypes,
    scoring_file: ScoringFileInput,
    genome_build: str | None,
    chains: Sequence[str],
    threads: int,
) -> tuple[AlignedGenotypes, list[Diagnostic]]:
    def read_no_calls(indices: Integers) -> Moments:
        """The batch's allele frequencies must not decide a strand, or results would depend on the batch."""
        return Moments(np.zeros(len(indices), np.int64), np.zeros(len(indices)), np.zeros(len(indices)))

    index = get_variant_index(genotypes.variants, genotypes.genome)
    matches = match_scoring_file(scoring_file, index, read_no_calls, genome_build, chains).matches
    matched_indices, first_rows = np.unique(matches.variant_indices, return_index=True)
    rows = matches.active_rows[first_rows]
    variant_indices, is_swapped = np.full(len(model.variants), -1), np.zeros(len(model.variants), bool)
    variant_indices[rows], is_swapped[rows] = matched_indices, ~matches.has_flags(SAME_ORDER)[first_rows]
    is_low = len(rows) < 0.5 * len(model.variants)
    summary = (create_warning if is_low else create_info)(
        "model_variants_matched",
        "The genotypes have {matched_count:,} of the model's {variant_count:,} variants."
        + " If their genome build is not the model's ({model_build}), set `genome_build`." * is_low,
        matched_count=len(rows),
        variant_count=len(model.variants),
        model_build=model.genome_build or "not declared",
    )
    return AlignedGenotypes(genotypes, variant_indices, is_swapped, threads), [summary, *matches.diagnostics]


def _summarize_reasons(table: pd.DataFrame) -> list[Diagnostic]:
    counts = table[table["reason"] != ""].groupby(["trait", "score", "reason"], sort=False).size()
    template = "{sample_count:,} sample(s) have missing values: {reason}."
    return [
        create_warning(
            "predictions_missing",
            template,
            trait=trait,
            score=score,
            reason=reason,
            sample_count=SampleCount(count),
        )
        for trait, score, reason, count in counts.reset_index().itertuples(index=False)
    ]


def select_score(
    model: StoredModel, path: str | Path, trait: str, settings: TraitSettings | None
) -> StoredScore:
    """Return the headline score of `trait`, or of the model's only trait, if it agrees with `settings`."""
    traits = list(dict.fromkeys(score.trait for score in model.scores))
    if trait not in traits and len(traits) > 1:
        raise InputError(
            f"{path} has the traits {', '.join(traits)}, but not '{trait}'. Give the study's trait the same "
            "name, or restrict the score with `traits`."
        )
    score = next(score for score in model.scores if score.trait == trait or len(traits) == 1)
    if settings and (outcome := score.outcome):
        transform = None if settings.transform == "none" else settings.transform
        if (outcome.family, outcome.transform) != (settings.family.name, transform):
            raise InputError(
                f"{path} predicts '{score.trait}' with type {outcome.family} and transform "
                f"{outcome.transform or 'none'}, but '{trait}' has {settings.family.name} and "
                f"{transform or 'none'}. Set the same `type` and `transform`, or evaluate that study's "
                "weights with `weights`."
            )
    return score
