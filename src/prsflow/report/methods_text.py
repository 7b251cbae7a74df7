"""The methods section for a paper. A step is described only if the result tables show that it ran."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from prsflow import __version__
from prsflow.config.study import Study
from prsflow.domain.results import ResultTables
from prsflow.domain.settings import DEFAULT_VARIANT_CALL_RATE
from prsflow.io.scoring_files.catalog import is_catalog_id
from prsflow.methods.settings import ScoreSettings
from prsflow.report.formatting import UNLIMITED, format_count, format_list, format_name, format_plural
from prsflow.report.results import StudyResults, TraitResults

# Text cites these as [@key], also in a weight method's description.
REFERENCES = {
    "snakemake": "Mölder F, et al. Sustainable data analysis with Snakemake. F1000Research 2021;10:33.",
    "king": "Manichaikul A, et al. Robust relationship inference in genome-wide association studies. "
    "Bioinformatics 2010;26:2867-2873.",
    "pca": "Price AL, et al. Principal components analysis corrects for stratification in genome-wide "
    "association studies. Nat Genet 2006;38:904-909.",
    "clumping": "International Schizophrenia Consortium. Common polygenic variation contributes to risk of "
    "schizophrenia and bipolar disorder. Nature 2009;460:748-752.",
    "ldpred2": "Privé F, Arbel J, Vilhjálmsson BJ. LDpred2: better, faster, stronger. "
    "Bioinformatics 2020;36:5424-5431.",
    "sbayesr": "Lloyd-Jones LR, et al. Improved polygenic prediction by Bayesian multiple regression on "
    "summary statistics. Nat Commun 2019;10:5086.",
    "sandwich": "Liang KY, Zeger SL. Longitudinal data analysis using generalized linear models. "
    "Biometrika 1986;73:13-22.",
    "shrinkage": "van Houwelingen JC, le Cessie S. Predictive value of statistical models. "
    "Stat Med 1990;9:1303-1325.",
    "catalog": "Lambert SA, et al. The Polygenic Score Catalog as an open database for reproducibility and "
    "systematic evaluation. Nat Genet 2021;53:420-425.",
    "liability": "Lee SH, Goddard ME, Wray NR, Visscher PM. A better coefficient of determination for "
    "genetic profile analysis. Genet Epidemiol 2012;36:214-224.",
    "nagelkerke": "Nagelkerke NJD. A note on a general definition of the coefficient of determination. "
    "Biometrika 1991;78:691-692.",
    "cox": "Cox DR. Regression models and life-tables. J R Stat Soc B 1972;34:187-220.",
    "harrell": "Harrell FE, et al. Evaluating the yield of medical tests. JAMA 1982;247:2543-2546.",
    "bootstrap": "Efron B, Tibshirani RJ. An Introduction to the Bootstrap. Chapman & Hall, 1993.",
    "delong": "DeLong ER, DeLong DM, Clarke-Pearson DL. Comparing the areas under two or more correlated "
    "receiver operating characteristic curves: a nonparametric approach. Biometrics 1988;44:837-845.",
    "holm": "Holm S. A simple sequentially rejective multiple test procedure. Scand J Stat 1979;6:65-70.",
    "uno": "Uno H, et al. On the C-statistics for evaluating overall adequacy of risk prediction procedures "
    "with censored survival data. Stat Med 2011;30:1105-1117.",
    "decision": "Vickers AJ, Elkin EB. Decision curve analysis: a novel method for evaluating prediction "
    "models. Med Decis Making 2006;26:565-574.",
    "normalising": "Khan A, et al. Genome-wide polygenic score to predict chronic kidney disease across "
    "ancestries. Nat Med 2022;28:1412-1420.",
}


GWAS_MODELS = {
    "fixed": "with the covariates as fixed effects",
    "mixed": "with the covariates, in a leave-one-chromosome-out mixed model",
}


@dataclass(frozen=True)
class MethodsSection:
    paragraphs: list[str]
    references: list[str]


def render_methods_text(tables: ResultTables, study: Study, versions: dict[str, str]) -> str:
    """Return the paragraphs, then the numbered references, as plain text."""
    section = build_methods_section(StudyResults.from_exact_tables(tables, study), versions)
    references = "\n".join(f"{index}. {text}" for index, text in enumerate(section.references, 1))
    return "\n\n".join(filter(None, [*section.paragraphs, references])) + "\n"


def build_methods_section(results: StudyResults, versions: dict[str, str]) -> MethodsSection:
    paragraphs = [
        _describe_cohort(results, versions),
        _describe_scores(results),
        _describe_evaluation(results),
        _describe_risk(results),
        _describe_clinical(results),
    ]
    text = "\n".join(filter(None, map(" ".join, paragraphs)))
    citation = re.compile(rf"\[@({'|'.join(REFERENCES)})\]")
    cited_keys = list(dict.fromkeys(citation.findall(text)))
    numbered_text = citation.sub(lambda match: f"[{cited_keys.index(match[1]) + 1}]", text)
    return MethodsSection(numbered_text.split("\n"), [REFERENCES[key] for key in cited_keys])


def _describe_cohort(results: StudyResults, versions: dict[str, str]) -> Iterator[str]:
    study = results.study
    workflow = f" on Snakemake {versions['snakemake']} [@snakemake]" if "snakemake" in versions else ""
    yield f"We used prsflow {versions.get('prsflow', __version__)}{workflow}, with random seed {study.seed}."
    if any(score.method for score in study.scores.values()):
        relaxed = results.get_diagnostic_fields("call_rates_relaxed")
        call_rate = relaxed.get("variant_call_rate", study.qc.variant_call_rate)
        yield (
            f"Weights were learned from variants with a minor allele frequency of at least {study.qc.maf:g} "
            f"and a call rate of at least {DEFAULT_VARIANT_CALL_RATE if call_rate is None else call_rate:g}."
        )
        if results.has_diagnostic("hardy_weinberg_skipped"):
            yield "No Hardy-Weinberg filter was applied."
    if "kinship_histogram" in results.tables and study.split.max_kinship:
        kinship = results.get_diagnostic_fields("related_pairs")
        is_king = kinship.get("estimator", "king") == "king"
        estimator = "a KING-robust kinship [@king]" if is_king else "a kinship from genotype distances"
        cutoff = kinship.get("cutoff", study.split.max_kinship)
        yield f"{results.plural_noun.title()} with {estimator} above {cutoff:g} formed a family."
    if results.has_diagnostic("ancestry_not_adjusted"):
        yield "The variants could not describe ancestry, so no principal components were adjusted for."
    if reference := results.get_diagnostic_fields("reference_pca"):
        yield (
            "Principal components (PCs) [@pca] were fitted on a reference panel of "
            f"{reference['population_count']} populations. The cohort was projected onto them, and each "
            f"{results.singular_noun} was assigned to a population that they resembled, if any."
        )
    elif results.pc_count:
        yield (
            f"We computed {format_plural(results.pc_count, 'principal component')} (PCs) [@pca] "
            "after pruning."
        )
    yield from _describe_split(results)


def _describe_split(results: StudyResults) -> Iterator[str]:
    split = results.study.split
    sets = [name for name in ("discovery", "tuning") if results.has_rows("sets", set=name)]
    if _uses_ci_method(results, "folds"):
        yield (
            f"Scores were cross-fitted in {split.folds} folds, so that each {results.singular_noun} was "
            "scored by weights learned without them or their family."
        )
    elif sets:
        split_method = f"by the column {format_name(split.column)}" if split.column else "at random"
        yield (
            f"{results.plural_noun.title()} were divided {split_method} into "
            f"{format_list([*sets, 'target'])} sets, with no family in both the target and another set. "
            "No target outcome was used to learn or tune a score."
        )


def _describe_scores(results: StudyResults) -> Iterator[str]:
    gwas_traits = [trait for trait in results.traits if trait.gwas_model]
    for model, description in GWAS_MODELS.items():
        if traits := [trait for trait in gwas_traits if trait.gwas_model == model]:
            regressions = format_list(list(dict.fromkeys(trait.family.regression_name for trait in traits)))
            names = format_list([trait.name for trait in traits], UNLIMITED)
            yield f"We ran a GWAS of {names} by {regressions} regression, {description}."
    names_by_source: dict[str, list[str]] = {}
    for name, score in results.study.scores.items():
        names_by_source.setdefault(_describe_source(score), []).append(format_name(name))
    for source, scores in names_by_source.items():
        subject = f"scores {format_list(scores, UNLIMITED)} were" if scores[1:] else f"score {scores[0]} was"
        yield f"The {subject} {source}."
    if _has_code(results, "absent_variants_imputed"):
        yield "Scored variants that the genotypes lacked contributed the value expected from their frequency."
    if results.has_rows("bayes_fits", fit="individual"):
        yield "Where the cohort allowed, Bayesian fits used individual genotypes, not summary statistics."
    if _has_code(results, "tuned_from_statistics"):
        yield "Each tuned score was selected on a held-out fraction of its GWAS, drawn from its statistics."
    if gwas_traits and (results.has_rows("ensemble") or results.has_rows("threshold_search")):
        yield "After tuning, weights from this GWAS were refitted on the discovery and tuning sets together."
    if results.has_rows("overlap") and results.get_table("overlap")["p_value"].notna().any():
        outcome = "was detected" if _has_code(results, "sample_overlap") else "was not detected"
        yield f"We tested for sample overlap between external GWAS and the target set; it {outcome}."
    if unknown_overlap_names := [
        format_name(name) for name, score in results.study.scores.items() if score.may_overlap
    ]:
        yield (
            f"Whether this cohort overlaps the {results.plural_noun} behind "
            f"{format_list(unknown_overlap_names, UNLIMITED)} is unknown."
        )


def _describe_source(score: ScoreSettings) -> str:
    if method := score.weight_method:
        sources = [
            "this GWAS" if entry.is_study else f"the summary statistics in {PurePath(entry.path).name}"
            for entry in score.gwas_entries
        ]
        source = format_list(sources or ["this GWAS"], UNLIMITED)
        return method.describe(score, source)
    if score.model:
        return f"computed by the stored model {PurePath(score.model).name}, without refitting"
    if not score.weights:
        return "computed beforehand"
    if is_catalog_id(score.weights):
        return f"computed from the weights of {score.weights} in the PGS Catalog [@catalog]"
    return f"computed from the weights in {PurePath(score.weights).name}"


def _describe_evaluation(results: StudyResults) -> Iterator[str]:
    traits = [trait for trait in results.traits if trait.get_effect()]
    if not traits:
        return
    yield "We standardised each score in the target set, and compared models with and without it."
    yield from map(_describe_models, traits)
    if _uses_ci_method(results, "bootstrap"):
        clusters = {"family_bootstrap": "whole families", "stratum_bootstrap": "whole strata"}
        units = " or ".join(noun for method, noun in clusters.items() if _uses_ci_method(results, method))
        yield (
            f"Intervals of accuracy come from {format_count(results.study.bootstrap.replicates)} bootstrap "
            f"resamples [@bootstrap] of {units or results.plural_noun}, with the models refitted in each."
        )
    if _uses_ci_method(results, "cluster_robust"):
        yield "Among relatives, effects per SD have cluster-robust intervals and p-values [@sandwich]."
    if any(trait.get_effect().ci_method.startswith("robust") for trait in traits):
        yield "With sampling weights, effects per SD have robust intervals and p-values [@sandwich]."
    if _uses_ci_method(results, "folds"):
        yield "Intervals and tests were widened for the dependence between folds."
    if any(trait.get_gain().is_corrected for trait in traits):
        yield "Accuracy was corrected for optimism by heuristic shrinkage [@shrinkage]."
    if results.has_rows("comparisons"):
        delong = " and DeLong's test [@delong]" if results.has_rows("comparisons", test="delong") else ""
        yield f"Scores were compared by the paired bootstrap{delong}, with Holm's adjustment [@holm]."
    if results.has_rows("group_tests"):
        columns = format_list(results.study.groups, UNLIMITED)
        yield f"Scores were also evaluated within levels of {columns}, and effects compared by Cochran's Q."


def _has_code(results: StudyResults, code: str) -> bool:
    return any(diagnostic.code == code for diagnostic in results.tables.diagnostics)


def _uses_ci_method(results: StudyResults, ci_method: str) -> bool:
    return results.has_rows("metrics") and any(
        ci_method in name for name in results.get_table("metrics")["ci_method"].unique()
    )


def _describe_models(trait: TraitResults) -> str:
    is_stratified = trait.strata_column is not None
    model = trait.family.select(
        quantitative="linear regression",
        binary="conditional logistic regression" if is_stratified else "logistic regression",
        survival=f"{'stratified ' if is_stratified else ''}Cox regression [@cox]",
    )
    measures = {
        trait.family.effect_metric: f"the {trait.get_effect().label}",
        "r2": "R² on the observed scale" if trait.family.has_events else "R²",
        "nagelkerke_r2": "Nagelkerke's R² [@nagelkerke]",
        "auc": "the AUC",
        "c_index": "Harrell's C-index [@harrell]",
    }
    if prevalence := trait.settings.prevalence:
        measures["liability_r2"] = f"R² on the liability scale [@liability] at a prevalence of {prevalence:g}"
    reported = [text for metric, text in measures.items() if trait.get_estimate(metric, "full")]
    entry = " with delayed entry" if trait.settings.entry else ""
    adjusted = (
        f"adjusted for {trait.describe_covariates(max_items=UNLIMITED)}"
        if trait.describe_covariates()
        else "without covariates"
    )
    return (
        f"For {trait.name} we used {model}{entry} in {trait.describe_sample()}, "
        f"{', '.join([adjusted, *trait.describe_design()])}, and report {format_list(reported)}."
    )


def _describe_risk(results: StudyResults) -> Iterator[str]:
    if results.has_rows("pc_correlations"):
        yield "For percentiles, each score's mean and variance were normalised along the PCs [@normalising]."
    if _has_code(results, "normalized_by_reference"):
        yield "That normalisation was fitted in the reference panel, for the scores that it covered."
    if results.has_rows("calibration"):
        yield "Calibration was assessed for a model refitted in the target set, by cross-validation."
    if any(trait.settings.prevalence and trait.has_rows("risk") for trait in results.traits):
        yield "Where a prevalence was given, the target was weighted to it for risks and predictive values."
    if any(trait.settings.competing and trait.has_rows("risk") for trait in results.traits):
        yield "With competing events, absolute risk is the cumulative incidence."
    if results.has_rows("metrics", metric="uno_c_index"):
        yield "Discrimination at the horizon is given by Uno's C-index [@uno] and the time-dependent AUC."
    if results.has_rows("decision"):
        yield "Net benefit was assessed by decision curves [@decision]."


def _describe_clinical(results: StudyResults) -> Iterator[str]:
    for trait in results.traits:
        if trait.frozen_scores:
            names = format_list([format_name(score) for score in trait.frozen_scores], UNLIMITED)
            yield f"For {trait.name}, the stored predictions of {names} were validated without refitting."
        if trait.transformed.scores:
            yield f"Being skewed, {trait.name} was also analysed on the {trait.transform_name} scale."
        if trait.get_estimate("observed_expected", "baseline"):
            yield f"For {trait.name}, the risk {format_name(trait.baseline_name)} was evaluated as given."
        if trait.get_estimate("idi", "baseline_incremental"):
            thresholds = format_list(
                [f"{100 * risk:g}%" for risk in trait.settings.risk_thresholds], UNLIMITED
            )
            measures = ["discrimination", "net benefit", "the integrated discrimination improvement"]
            measures += [f"the net reclassification improvement at {thresholds}"] if thresholds else []
            yield (
                "Each score was added to it by cross-validation, and compared with the recalibrated risk by "
                f"{format_list(measures)}."
            )
        if trait.has_rows("interactions"):
            covariates = format_list(trait.settings.interactions, UNLIMITED)
            yield f"For {trait.name}, we tested the interaction of each score with {covariates}."
    if results.has_rows("metrics", model="within_family"):
        yield "Among siblings, effects were decomposed into their within-family and between-family parts."
