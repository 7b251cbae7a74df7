"""Apply scoring files to genotype files."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from prsflow.core.diagnostics import format_diagnostics, print_messages
from prsflow.core.progress import report_progress
from prsflow.domain.settings import GenotypeOptions, SampleFilter
from prsflow.harmonization.inputs import create_variant_filter, prepare_chains, read_scoring_sites
from prsflow.harmonization.weights import HarmonizedWeights, harmonize_weights
from prsflow.io.genotypes.opening import open_with_temporary_cache
from prsflow.io.genotypes.paths import expand_paths, requires_transcoding
from prsflow.io.phenotypes.ids import compute_filter_mask
from prsflow.io.scoring_files.catalog import ScoringFileInput, download_scoring_file, is_catalog_id
from prsflow.io.scoring_files.header import list_scores, open_scoring_file
from prsflow.scoring.single_pass import SinglePassScorer

_FILE_SUFFIXES = (".gz", ".zst", ".txt", ".tsv", ".csv", ".xlsx")


@report_progress("Scoring")
def score_genotype_files(
    inputs: Mapping[str, ScoringFileInput],
    patterns: Sequence[str],
    *,
    genome_build: str | None,
    options: GenotypeOptions,
    threads: int,
    chains: Sequence[str] = (),
    on_match: Callable[[str, HarmonizedWeights], None] | None = None,
) -> pd.DataFrame:
    """Return IID and a column per key of `inputs`, and print diagnostics. `on_match` gets each match."""
    scoring_files, variant_filter = list(inputs.values()), None
    prepare_chains(scoring_files, expand_paths(patterns), options, genome_build, chains)
    if any(map(requires_transcoding, expand_paths(patterns))):
        print_messages("Decoding the variants that the scores need")
        variant_filter = create_variant_filter(
            scoring_files=scoring_files, genome_build=genome_build, chains=chains, fasta=options.fasta
        )
    read_sites = partial(read_scoring_sites, scoring_files, genome_build, chains)
    with open_with_temporary_cache(patterns, threads, variant_filter, options, read_sites) as genotypes:
        print_messages(*format_diagnostics(genotypes.diagnostics))
        sample_ids = genotypes.samples["IID"]
        sample_mask = compute_filter_mask(SampleFilter(keep=None, remove=None, id_column=None), sample_ids)
        if not sample_mask.all():
            print_messages(
                f"Note: {(~sample_mask).sum():,} withdrawn sample(s), with negative IDs, are not scored."
            )
        scorer = SinglePassScorer(genotypes, threads)
        matches = harmonize_weights(
            scoring_files,
            genotypes,
            genome_build=genome_build,
            sample_mask=sample_mask,
            missing_calls=options.missing_calls,
            chains=chains,
            fasta=options.fasta,
            threads=threads,
            read_last_group=scorer.read_genotypes,
        )
        for name, match in zip(inputs, matches, strict=True):
            print_messages(*format_diagnostics(match.tables.with_labels(score=name).diagnostics))
            if on_match:
                on_match(name, match)
            scorer.weights.append(match.weights)
        scores = scorer.compute_scores()
    table = pd.DataFrame(scores, columns=list(inputs))
    table.insert(0, "IID", sample_ids)
    return table[sample_mask].reset_index(drop=True)


def list_scoring_inputs(
    weights: Sequence[str], columns: dict[str, str], min_coverage: float, genome_build: str | None
) -> dict[str, ScoringFileInput]:
    """Return each score by its column name in the output: FILE, or FILE.SCORE if the file holds several."""
    inputs = {}
    for argument, name in zip(weights, _get_file_labels(weights), strict=True):
        path = download_scoring_file(argument, genome_build) if is_catalog_id(argument) else Path(argument)
        selections = {f"{name}.{score}": {"score": score} for score in list_scores(path, columns)}
        for label, selection in (selections or {name: {}}).items():
            open_scoring_file(path, columns | selection)  # Fail before the genotypes are decoded.
            inputs[label] = ScoringFileInput(
                path=str(path), columns=columns | selection, min_coverage=min_coverage
            )
    return inputs


def _get_file_labels(weights: Sequence[str]) -> list[str]:
    """Return each file's name without its suffixes, or its whole path where that name is not unique."""
    stems = [Path(name).name for name in weights]
    for suffix in _FILE_SUFFIXES:
        stems = [stem.removesuffix(suffix) for stem in stems]
    return [
        name if [*stems, "IID"].count(stem) > 1 else stem for name, stem in zip(weights, stems, strict=True)
    ]
