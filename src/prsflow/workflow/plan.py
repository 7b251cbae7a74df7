"""Everything that the rules need to know about a study, resolved once when the Snakefile is read."""

import json
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from prsflow import __version__, steps
from prsflow.config.loading import parse_study, read_config
from prsflow.config.output_paths import OutputPaths
from prsflow.config.ownership import acquire_output_directory, identify_workflow, remove_outdated_work
from prsflow.config.study import Study
from prsflow.core.diagnostics import format_diagnostics, print_messages
from prsflow.core.errors import InputError, handle_input_errors
from prsflow.core.files import to_file_name, write_text
from prsflow.io.genotypes.paths import expand_paths, get_sidecar_paths, requires_transcoding
from prsflow.io.output_directory import validate_input_locations
from prsflow.methods.settings import select_fit_inputs
from prsflow.steps.base import GenotypeFiles, StepParameters, StudyContext, get_trait_key
from prsflow.workflow.preloading import call_preloaded
from prsflow.workflow.resources import ResourceEstimates

DEMO_FILES = [
    f"results/demo-data/{name}"
    for name in ("cohort.bed", "cohort.bim", "cohort.fam", "phenotypes.tsv", "published.txt.gz")
]
_CONTENT_KEYS = {"samples", "genotypes", "traits", "scores", "config"}


def select_study(config: Mapping[str, Any], config_paths: Iterable[str | Path], demo: str | Path) -> Study:
    """Return the user's study, or the demo if `config` holds only settings that override the demo's."""
    paths = [Path(path) for path in config_paths]
    for path in paths:
        read_config(path)  # Snakemake's own reader accepts duplicate keys.
    if not paths and not _CONTENT_KEYS & set(config):
        config = read_config(Path(demo)) | dict(config)
    return parse_study(config, str(paths[-1]) if paths else "config")


class Plan:
    def __init__(self, study: Study) -> None:
        config = study.model_dump()
        self.study = study = study.download_inputs()
        self.requirements, self.outputs = study.requirements, OutputPaths(study)
        self.is_demo = study.genotypes == DEMO_FILES[:1]
        self._generated_paths = set(DEMO_FILES if self.is_demo else ())
        genotypes, ld_reference, reference, *gwas_panels = self._find_genotype_files()
        genotype_paths = [] if self.is_demo else [Path(path) for path in genotypes.files]
        self.estimates = estimates = ResourceEstimates.from_study(study, genotype_paths)
        self._context = StudyContext(
            study,
            self.requirements,
            genotypes,
            ld_reference,
            reference,
            dict(zip(study.external_gwas, gwas_panels, strict=True)),
            shard_count=estimates.shard_count,
            ld_shard_count=estimates.ld_shard_count,
            scoring_shard_count=estimates.scoring_shard_count,
            config=config,
        )

    def _find_genotype_files(self) -> list[GenotypeFiles]:
        """Return the files of the cohort and of all panels, after validating the locations of all inputs."""
        study, options = self.study, self.study.genotype_options
        cache_paths: dict[Path, str] = {}
        if "{" in study.output or "}" in study.output:
            raise InputError(f"Snakemake cannot write to {study.output}. Name a directory without {{ and }}.")

        def resolve_files(patterns: list[str]) -> GenotypeFiles:
            if self.is_demo and patterns is study.genotypes:
                return GenotypeFiles(
                    files=patterns,
                    sidecar_paths={patterns[0]: DEMO_FILES[1:3]},
                    cache_paths={},
                    options=options,
                )
            paths = expand_paths(patterns)
            for path in filter(requires_transcoding, paths):
                cache_paths.setdefault(path, self.get_path(f"work/decoded/{len(cache_paths)}.cache"))
            return GenotypeFiles(
                files=list(map(str, paths)),
                sidecar_paths={str(path): list(map(str, get_sidecar_paths(path))) for path in paths},
                cache_paths={str(path): cache_paths[path] for path in paths if path in cache_paths},
                options=options,
            )

        try:
            reference_patterns = study.reference.genotypes if study.reference else []
            datasets = list(map(resolve_files, (study.genotypes, study.ld_reference, reference_patterns)))
            datasets += [resolve_files(gwas.ld_reference) for gwas in study.external_gwas.values()]
            paths = [*study.input_paths, *(path for files in datasets for path in files.paths)]
            if missing := [
                path for path in paths if path not in self._generated_paths and not Path(path).is_file()
            ]:
                raise InputError(f"A file is missing: {', '.join(missing)}.")
        except InputError:
            self.check_inputs()  # Its message is more specific, and lists every other error too.
            raise
        validate_input_locations(self.outputs.directory, paths)
        return datasets

    def prepare_output_directory(self, config_paths: Sequence[str | Path]) -> None:
        """Lock the directory, and store each job's settings in a file that changes only when they do.

        Snakemake detects changed `params` by itself only while its .snakemake directory is intact.
        """
        acquire_output_directory(self.study, identify_workflow(self.study, config_paths))
        remove_outdated_work(self.study)
        for step, parameters_by_key in self._parameters.items():
            for key in parameters_by_key:
                path, text = self._get_settings_path(step, key), json.dumps(self._dump(step, key), indent=1)
                if not path.exists() or path.read_text(encoding="utf-8") != text:
                    write_text(path, text)

    def check_inputs(self) -> None:
        """Validate the inputs before any job starts, and print how they were interpreted."""
        has_inputs = all(Path(path).exists() for path in self._generated_paths)
        if has_inputs and (status := call_preloaded(_check_inputs, self.study)):
            sys.exit(status)

    def get_path(self, name: str) -> str:
        return str(self.outputs / name)

    def expand(self, pattern: str, values: Iterable[Any]) -> list[str]:
        """Return the path for each of `values`, which replaces the * in `pattern`."""
        return [self.get_path(pattern.replace("*", str(value))) for value in values]

    def expand_traits(self, pattern: str, traits: Iterable[str]) -> list[str]:
        return self.expand(pattern, map(get_trait_key, traits))

    @property
    def trait_pattern(self) -> str:
        return "|".join(re.escape(get_trait_key(trait)) for trait in self.study.traits or [""])

    @property
    def sumstats_pattern(self) -> str:
        return "|".join(re.escape(to_file_name(name)) for name in self.requirements.sumstats_scores) or "(?!)"

    def _list_matched(self, kind: str, scores: Iterable[str]) -> list[str]:
        return self.expand(f"work/matched/*.{kind}.pkl", map(to_file_name, scores))

    @property
    def variant_sources(self) -> list[str]:
        """The statistics whose variants are the only ones to count and correlate, if no GWAS needs all."""
        requirements = self.requirements
        return self._list_matched(
            "statistics", [] if requirements.gwas_traits else requirements.sumstats_scores
        )

    @property
    def matched_statistics(self) -> list[str]:
        return self._list_matched("statistics", self.requirements.sumstats_scores)

    @property
    def gwas_positions(self) -> list[str]:
        """The file with each external GWAS's position in the PCs, if the study has any."""
        return self.expand("work/gwas_ld/positions.*.pkl", [0] if self.requirements.sumstats_scores else [])

    @property
    def applies_models(self) -> bool:
        return any(score.model for score in self.study.scores.values())

    @property
    def matched_weights(self) -> list[str]:
        return self._list_matched("weights", self.requirements.scoring_file_scores)

    @property
    def final_weights(self) -> list[str]:
        return [
            *self.expand_traits("work/learned/*.pkl", self.requirements.fitted_traits),
            *self.matched_weights,
        ]

    def get_fit_inputs(self, wildcards: Any) -> dict[str, list[str]]:
        """Return the files from which a trait's weights are fitted. None holds a target outcome."""
        requirements = self.requirements
        (trait,) = [name for name in requirements.fitted_traits if get_trait_key(name) == wildcards.trait]
        scores = select_fit_inputs(self.study.get_scores(trait))
        shards = range(self.estimates.shard_count if trait in requirements.gwas_traits else 0)
        ld_names = [
            f"{index}.{shard}"
            for index, gwas in enumerate(self.study.external_gwas.values())
            for shard in range(self.estimates.ld_shard_count if gwas.score in scores else 0)
        ]
        return {
            "training": self.expand_traits("work/training/*.pkl", {trait} & {*requirements.training_traits}),
            "gwas": self.expand(f"work/gwas/{wildcards.trait}.*.pkl", shards),
            "statistics": self._list_matched(
                "statistics", [key for key, gwas in self.study.external_gwas.items() if gwas.score in scores]
            ),
            "gwas_ld": self.expand("work/gwas_ld/*.ld", ld_names),
            "gwas_ld_indices": self.expand("work/gwas_ld/indices.*.pkl", [0] if ld_names else []),
            "weights": self._list_matched("weights", [name for name in scores if scores[name].weights]),
        }

    @property
    def results(self) -> list[str]:
        """Each job's result tables, in the order in which the report lists their diagnostics."""
        requirements = self.requirements
        names = ["gather_scores"] + ["find_structure"] * bool(self.study.genotypes)
        names += [f"match_statistics.{to_file_name(name)}" for name in requirements.sumstats_scores]
        names += ["compute_gwas_ld.0"] * bool(requirements.sumstats_scores)
        names += ["apply_models"] * self.applies_models
        names += ["match_weights"] * bool(requirements.scoring_file_scores)
        names += [f"write_gwas.{get_trait_key(trait)}" for trait in requirements.gwas_traits]
        names += [f"learn_weights.{get_trait_key(trait)}" for trait in requirements.fitted_traits]
        names += ["audit_pitfalls"] * bool(requirements.gwas_traits)
        names += ["detect_overlap"] * bool(requirements.sumstats_scores and self.study.traits)
        names += ["evaluate_scores", "describe_risk"] * bool(self.study.traits)
        return self.expand("work/results/*.pkl", names)

    def get_settings(self, step: str, key: str = "") -> Callable[[Any], dict[str, Any]]:
        """Return a rule's `params`, as a function: Snakemake would expand wildcards in any other value."""
        return lambda wildcards: self._dump(step, key.format(**wildcards))

    def get_inputs(self, step: str, key: str = "") -> Callable[[Any], list[str]]:
        """Return a rule's input function for the user's files, their genotype caches and its settings."""

        def list_inputs(wildcards: Any) -> list[str]:
            resolved_key = key.format(**wildcards)
            parameters, settings_path = (
                self._parameters[step][resolved_key],
                self._get_settings_path(step, resolved_key),
            )
            # Braces in a path would be parsed as a wildcard. Such a file is tracked by its stamp alone.
            paths = [path for path in dict.fromkeys(parameters.paths) if not {"{", "}"} & set(path)]
            return [*paths, *parameters.cache_paths, *[str(settings_path)] * settings_path.exists()]

        return list_inputs

    @cached_property
    def _parameters(self) -> dict[str, Mapping[str, StepParameters]]:
        names = [module.name for module in pkgutil.iter_modules(steps.__path__) if module.name != "base"]
        return {
            name: import_module(f"prsflow.steps.{name}").Parameters.from_study_by_wildcard(self._context)
            for name in names
        }

    def _get_settings_path(self, step: str, key: str) -> Path:
        return self.outputs / f"work/settings/{step}{key and f'.{key}'}.json"

    def _dump(self, step: str, key: str) -> dict[str, Any]:
        parameters = self._parameters[step][key]
        stamps = {path: self._get_stamp(path) for path in parameters.paths}
        return {"version": __version__, "parameters": parameters.model_dump(), "files": stamps}

    def _get_stamp(self, path: str) -> list[int]:
        """Snakemake detects only a newer file; size and time also reveal one replaced by an older file."""
        if path in self._generated_paths:
            return []
        status = Path(path).stat()
        return [status.st_size, status.st_mtime_ns]


def _check_inputs(study: Study) -> None:
    from prsflow.config.validation import check_study

    with handle_input_errors():
        print_messages(*format_diagnostics(check_study(study).diagnostics))


def prepare_launcher() -> None:
    """Tell jobs which Python launched them, and avoid an interpreter path that Snakemake fails to quote."""
    os.environ["PRSFLOW_LAUNCHER"] = sys.prefix
    if re.search(r"[^\w@%+=:,./-]", sys.executable):
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        sys.executable = Path(sys.executable).name
