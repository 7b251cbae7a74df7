"""`method: bayes`: Bayesian regression on all variants, with a learned mixture prior and no tuning."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, override

from prsflow.core.diagnostics import create_info, create_warning
from prsflow.methods.base import Candidate, MethodOptions, MethodRequirements, WeightMethod

if TYPE_CHECKING:
    from prsflow.domain.results import ResultTables
    from prsflow.domain.weights import Weights
    from prsflow.methods.bayesian.joint import JointFit
    from prsflow.methods.bayesian.regression import BayesFit
    from prsflow.methods.context import FitContext, GwasSource

WARNING_LD_SHRINKAGE = 0.35
MIN_ANCESTRY_CORRELATION = 0.5  # A GWAS that is less correlated with the first cannot stand for its ancestry.


class Bayes(WeightMethod[MethodOptions]):
    name = "bayes"
    description = (
        "Bayesian regression with a mixture prior, in prsflow's own version of the model of LDpred2 "
        "[@ldpred2] and SBayesR [@sbayesr]"
    )
    needs_sample_size = True
    supports_joint_fit = True

    @override
    def get_requirements(self, options: MethodOptions) -> MethodRequirements:
        return MethodRequirements(gwas=True, correlations=True)

    @override
    def fit(self, context: FitContext, name: str, options: MethodOptions) -> tuple[Weights, ResultTables]:
        import pandas as pd

        from prsflow.domain.results import ResultTables, concat_tables

        gwas = context.get_training_gwas(name)
        fit, joint_fit = _fit_member(gwas, 0), _fit_jointly(gwas)
        summary = {
            "fit": fit.data_level,
            "heritability": fit.heritability,
            "polygenicity": fit.polygenicity,
            "regularisation": fit.ld_shrinkage,
            "expected_r2": fit.expected_r2,
        }
        tables = ResultTables(bayes_fits=pd.DataFrame([summary]))
        if joint_fit:
            tables = concat_tables([tables, _summarize_joint_fit(gwas, joint_fit)])
        if fit.ld_shrinkage < WARNING_LD_SHRINKAGE:
            return fit.weights, tables
        warning = create_warning(
            "ld_regularized",
            "The LD did not match the summary statistics, so it was shrunk by {shrinkage:.0%} to keep the "
            "fit stable, and the heritability is unreliable. Check that the GWAS is adjusted for ancestry, "
            "that its sample size is correct, and that the LD is from samples of the same ancestry.",
            shrinkage=fit.ld_shrinkage,
        )
        return fit.weights, concat_tables([tables, warning])

    @override
    def list_candidates(self, context: FitContext, name: str, options: MethodOptions) -> list[Candidate]:
        return [
            _create_candidate(
                context, name, context.get_discovery_gwas(name), context.get_training_gwas(name)
            )
        ]

    @override
    def list_pooled_candidates(self, context: FitContext, names: Sequence[str]) -> list[Candidate]:
        """Fit jointly the scores of single external GWAS, once per trait that has several ancestries."""
        from dataclasses import replace

        from prsflow.methods.ancestries import find_distinct_ancestries
        from prsflow.methods.bayesian.joint_kernels import MAX_MEMBERS

        sources = {name: context.get_training_gwas(name) for name in names if name in context.external_gwas}
        listed = {
            member.identity for gwas in sources.values() if gwas.related for member in (gwas, *gwas.related)
        }
        names_by_identity = {
            gwas.identity: name for name, gwas in sources.items() if gwas.identity not in listed
        }
        pool = [sources[name] for name in names_by_identity.values()]
        candidates = []
        while len(pool) > 1:
            first, *others = members = pool[:MAX_MEMBERS]
            if find_distinct_ancestries({index: gwas.ld for index, gwas in enumerate(members)}).shape[1] == 1:
                break
            gwas = replace(first, related=tuple(others))
            candidate = _create_candidate(
                context, f"joint fit for {names_by_identity[first.identity]}", gwas, gwas
            )
            candidates.append(candidate)
            pool = [gwas for gwas in pool[1:] if gwas.identity not in candidate.replaced_gwas]
        return candidates


def _create_candidate(
    context: FitContext, name: str, discovery: GwasSource, training: GwasSource
) -> Candidate:
    """For a list of GWAS, merge the effects of the cohort's ancestries."""
    members, indices, replaced_gwas = (training, *training.related), [0], frozenset[str]()
    if training.related and (joint_fit := _fit_jointly(discovery)):
        from prsflow.methods.ancestries import find_distinct_ancestries, select_cohort_ancestries

        correlations = zip(members, joint_fit.genetic_correlations, strict=True)
        frequencies = find_distinct_ancestries(
            {
                index: member.ld
                for index, (member, correlation) in enumerate(correlations)
                if abs(correlation) >= MIN_ANCESTRY_CORRELATION
            }
        )
        if (indices := select_cohort_ancestries(frequencies, context)) != [0]:
            name += f" ({' + '.join(members[index].label or 'study' for index in indices)})"
            replaced_gwas = frozenset(members[index].identity for index in frequencies.columns)

    def fit_weights(gwas: GwasSource) -> Weights:
        fits = [_fit_member(gwas, index) for index in indices]
        if len(fits) == 1:
            return fits[0].weights
        from prsflow.methods.ancestries import merge_ancestry_weights

        terms = [
            (fit.weights, members[index].ld, fit.explained_variance)
            for index, fit in zip(indices, fits, strict=True)
        ]
        return gwas.cache.get_or_compute(
            ("merged", *indices, *_get_joint_key(gwas)), lambda: merge_ancestry_weights(terms)
        )

    return Candidate(
        name,
        fit_weights(discovery),
        refit=lambda: fit_weights(training),
        expected_r2=min(_fit_member(discovery, index).explained_variance for index in indices),
        replaced_gwas=replaced_gwas,
    )


def _fit_member(gwas: GwasSource, index: int) -> BayesFit:
    """Return the fit of one GWAS of a `sumstats` list, signed to predict the trait of the first.

    If nothing else proves informative, the first has exactly the fit that it would have alone.
    """
    import math

    from prsflow.domain.weights import Weights
    from prsflow.methods.bayesian.regression import BayesFit

    fit = _fit_jointly(gwas)
    if fit is None or (index == 0 and not fit.is_informative):
        return _fit_separately(gwas)
    weights, correlation = fit.weights[index], fit.genetic_correlations[index]
    effects = math.copysign(1, correlation) * weights.by_dosage[:, 1]
    return BayesFit(
        weights=Weights.from_effects(weights.variant_indices, effects, weights.frequency),
        data_level="summary",
        heritability=fit.heritabilities[index],
        polygenicity=fit.polygenicity,
        ld_shrinkage=fit.ld_shrinkages[index],
        explained_variance=correlation**2 * fit.explained_variances[index],
        noise_variance=1.0,
    )


def _fit_jointly(gwas: GwasSource) -> JointFit | None:
    if not gwas.related and gwas.annotations is None:
        return None
    from prsflow.methods.bayesian.joint import fit_joint

    members = [(member.statistics, member.ld) for member in (gwas, *gwas.related)]
    return gwas.cache.get_or_compute(
        ("joint", *_get_joint_key(gwas)),
        lambda: fit_joint(
            members, gwas.annotations, random=gwas.create_random_stream("joint"), threads=gwas.threads
        ),
    )


def _get_joint_key(gwas: GwasSource) -> tuple[int, ...]:
    """Scores that start with the same GWAS share its cache, so a key identifies the rest of the list."""
    return id(gwas.annotations), *(id(member.statistics) for member in gwas.related)


def _summarize_joint_fit(gwas: GwasSource, fit: JointFit) -> ResultTables:
    import pandas as pd

    from prsflow.domain.results import ResultTables

    labels, tables = [member.label or "study" for member in (gwas, *gwas.related)], {}
    if gwas.related:
        tables["genetic_correlations"] = pd.DataFrame(
            {
                "gwas": labels,
                "genetic_correlation": fit.genetic_correlations,
                "error_correlation": fit.error_correlations,
                "heritability": fit.heritabilities,
            }
        )
    if fit.enrichments:
        tables["annotation_enrichments"] = pd.DataFrame(
            list(fit.enrichments.items()), columns=["annotation", "enrichment"]
        )
    diagnostics = [
        create_info(
            "unrelated_gwas",
            "{gwas} is not used: its genetic correlation with {first} is {correlation:.2f}.",
            gwas=label,
            first=labels[0],
            correlation=fit.genetic_correlations[index],
        )
        for index, label in enumerate(labels)
        if index not in fit.related_indices
    ]
    return ResultTables(*diagnostics, **tables)


def _fit_separately(gwas: GwasSource) -> BayesFit:
    from prsflow.methods.bayesian.regression import fit_bayes

    return gwas.cache.get_or_compute(
        "bayes",
        lambda: fit_bayes(
            gwas.statistics,
            gwas.ld,
            individual_data=gwas.individual_data,
            random=gwas.create_random_stream("bayes"),
            threads=gwas.threads,
        ),
    )
