"""`prsflow.evaluate` and `prsflow.run_study`."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from numpy.typing import ArrayLike

from prsflow.api.results import Evaluation
from prsflow.cohort.membership import Cohort
from prsflow.config.loading import parse_study, read_config
from prsflow.config.study import Study
from prsflow.config.validation import split_without_genotypes
from prsflow.core.errors import InputError
from prsflow.core.files import write_text
from prsflow.core.parallel import count_available_cores
from prsflow.domain.results import ResultTables, concat_tables
from prsflow.domain.settings import TraitSettings
from prsflow.evaluation.bootstrap import run_bootstrap
from prsflow.evaluation.clinical.analysis import evaluate_clinical
from prsflow.evaluation.joining import build_target, sum_score_shards
from prsflow.evaluation.risk.analysis import evaluate_risk
from prsflow.evaluation.suite import evaluate_target
from prsflow.io.phenotypes.reading import parse_phenotype_frame
from prsflow.io.phenotypes.table import PhenotypeTable
from prsflow.stats.outcome_families import FamilyName

Names = str | Sequence[str]


def evaluate(
    dataframe: pd.DataFrame | Mapping[str, ArrayLike],
    trait: str,
    type: FamilyName,
    score: Names,
    *,
    covariates: Names | None = None,
    categorical: Names | None = None,
    groups: Names | None = None,
    prevalence: float | None = None,
    time: str | None = None,
    entry: str | None = None,
    competing: str | None = None,
    horizon: float | None = None,
    exclude_prevalent: bool = False,
    transform: Literal["log", "inverse_normal", "none"] | None = None,
    strata: str | None = None,
    sample_weights: str | None = None,
    baseline_risk: str | None = None,
    risk_thresholds: float | Sequence[float] | None = None,
    interactions: Names | None = None,
    overlap: str | Path = "unknown",
    id_column: str | None = None,
    keep: str | Path | None = None,
    remove: str | Path | None = None,
    missing_values: Sequence[float | str] | None = None,
    autosomes: int | None = None,
    quantiles: int | None = None,
    quantile_reference: Literal["lowest", "middle"] | None = None,
    min_cell_count: int | None = None,
    replicates: int | None = None,
    seed: int | None = None,
    threads: int | None = None,
) -> Evaluation:
    """Evaluate one or more score columns against a trait, in the samples with complete data.

    Args:
        dataframe: One row per sample, or a mapping of column names to arrays. A column FID declares families.
        trait: The column of values, case status or event status.
        type: "quantitative", "binary" or "survival".
        score: The score columns. The first is the headline.
        covariates: Columns, or terms such as "age^2" and "age*sex", to adjust for.
        categorical: Covariates whose numbers are category codes.
        groups: Columns within whose levels every score is also evaluated.
        prevalence: Binary: the population prevalence, for liability-scale R2 and absolute risk.
        time: Survival: the column of event or censoring times, or dates.
        entry: Survival: the column of times or dates at which follow-up began.
        competing: Survival: the column that marks a competing event.
        horizon: Survival: the time at which risk is stated.
        exclude_prevalent: Survival: exclude samples whose time is negative or before `entry`.
        transform: Quantitative: the scale on which the trait is analysed.
        strata: A column of matched sets or centres to condition on.
        sample_weights: A column of sampling weights.
        baseline_risk: A column with an existing clinical risk, as a probability, to add the score to.
        risk_thresholds: The risks at which `baseline_risk` is cut into categories.
        interactions: Covariates along which the score's effect is tested for a change.
        overlap: Sample overlap with the scores' training data: "none", "unknown", or a file of IDs.
        id_column: The column of IDs, if its name is unusual.
        keep: A file of the IDs to use.
        remove: A file of IDs to exclude.
        missing_values: Codes that mean missing. `[]` declares that there are none.
        autosomes: The number of autosomes of a species other than humans, whose families may be large.
        quantiles: The number of groups in the quantile table. Default: 10.
        quantile_reference: The quantile against which the others are compared. Default: "lowest".
        min_cell_count: The smallest count of samples that figures and the report show. Default: 10.
        replicates: The number of bootstrap replicates. Default: 1000.
        seed: The seed of the bootstrap. Default: 1.
        threads: Default: all cores. It never changes a result.

    Returns:
        An `Evaluation`. Invalid data raises `InputError`, which is a `ValueError`.

    Example:
        >>> result = prsflow.evaluate(samples, "t2d", "binary", "prs", covariates="age", prevalence=0.1)
        >>> auc = result.metrics.query("metric == 'auc' and model == 'score'")
        >>> bool(auc["ci_low"].iloc[0] > 0.5)
        True
    """
    options = {name: value for name, value in locals().items() if name not in ("dataframe", "threads")}
    study = build_column_study("prsflow.evaluate", samples="the data frame", **options)
    phenotypes = parse_phenotype_frame(pd.DataFrame(dataframe), study.phenotype_settings)
    cohort = split_without_genotypes(study, phenotypes)
    return Evaluation(evaluate_columns(study, phenotypes, cohort, threads or count_available_cores()), study)


def run_study(config: str | Path | Mapping[str, Any], *, threads: int | None = None) -> Evaluation:
    """Run the workflow, as `prsflow run` does, in a separate process. Finished steps are not repeated.

    Args:
        config: A config file, or a mapping with the same keys.
        threads: Default: all cores. It never changes a result.

    Returns:
        An `Evaluation` of all traits. The files are in the config's `output`.

    Example:
        >>> files = {"genotypes": "simulated/cohort.bed", "samples": "simulated/phenotypes.tsv"}
        >>> traits = {"height": {"type": "quantitative"}}
        >>> result = prsflow.run_study(files | {"traits": traits, "covariates": ["sex"], "output": "out"})
        >>> sorted(set(result.metrics["score"]))
        ['bayes', 'ct', 'ensemble']
    """
    from prsflow.steps.base import Job
    from prsflow.workflow.plan import Plan

    if isinstance(config, Mapping):
        study = parse_study(to_plain_values(config), "prsflow.run_study")
        # A config's path identifies its study. For a mapping, its data and its first trait do.
        identity = json.dumps([study.genotypes, study.samples, list(study.traits)[:1]])
        path = Path(study.output, f".config-{hashlib.sha256(identity.encode()).hexdigest()[:8]}.json")
        write_text(path, json.dumps(study.model_dump(exclude_unset=True)))
    else:
        path = Path(config)
        study = parse_study(read_config(path), str(path))
    _run_command("run", "--configfile", str(path), "--cores", str(threads or count_available_cores()))
    plan = Plan(study)
    return Evaluation(Job({"results": plan.results}, None, None, 1).load_results(), plan.study)


def _run_command(*arguments: str) -> None:
    """Relay the progress of a prsflow command, and raise its errors."""
    command, errors = (
        [sys.executable, "-P", "-c", "from prsflow.cli.main import main; main()", *arguments],
        [],
    )
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            if line.startswith("Error: "):
                errors.append(line.removeprefix("Error: ").rstrip())
            else:
                sys.stderr.write(line)
    if process.returncode:
        raise InputError(*errors) if errors else RuntimeError("The workflow failed; its log is above.")


def to_plain_values(value: Any) -> Any:
    """Convert paths, arrays and other sequences to the strings, numbers and lists of a config file."""
    if isinstance(value, Mapping):
        return {key: to_plain_values(item) for key, item in value.items()}
    if pd.api.types.is_list_like(value):
        return [to_plain_values(item) for item in value]
    return str(value) if isinstance(value, Path) else getattr(value, "item", lambda: value)()


def build_trait_settings(trait: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config that flat keyword options stand for. An option of None keeps its default."""
    settings = to_plain_values({key: value for key, value in options.items() if value is not None})
    trait_keys = [
        key for key in settings if key in TraitSettings.model_fields and key not in Study.model_fields
    ]
    return {"traits": {str(trait): {key: settings.pop(key) for key in trait_keys}}, **settings}


def build_column_study(
    source: str, trait: str, score: Names, overlap: str | Path | None, replicates: int | None, **options: Any
) -> Study:
    columns = score if pd.api.types.is_list_like(score) else [score]
    options["scores"] = {
        name: {"column": name, "overlap": overlap or "unknown"} for name in map(str, columns)
    }
    autosome_count = options.pop("autosomes")
    options["genome"] = None if autosome_count is None else {"autosomes": autosome_count}
    options["bootstrap"] = None if replicates is None else {"replicates": replicates}
    return parse_study(build_trait_settings(trait, options), source)


def evaluate_columns(study: Study, phenotypes: PhenotypeTable, cohort: Cohort, threads: int) -> ResultTables:
    """Run the workflow's evaluation steps for a study of one trait whose scores are all columns."""
    (trait,), settings = study.traits, study.phenotype_settings
    scores = sum_score_shards(study.pairs, phenotypes, [])
    target = build_target(
        trait,
        settings,
        phenotypes,
        cohort,
        score_names=list(study.scores),
        fitted_scores=(),
        scores=scores,
        normalized_scores={},
        quantile_reference=study.quantile_reference,
        min_cell_count=study.min_cell_count,
    )
    replicate_count, seed = study.bootstrap.replicates, study.seed
    replicates = run_bootstrap(
        target, replicate_count=replicate_count, job_index=0, job_count=1, seed=seed, threads=threads
    )
    return concat_tables(
        [
            cohort.summarize(phenotypes, scores),
            evaluate_target(target, [replicates], quantile_count=study.quantiles, threads=threads),
            evaluate_risk(target, seed=seed, threads=threads),
            evaluate_clinical(target, replicate_count=replicate_count, seed=seed, threads=threads),
        ]
    )
