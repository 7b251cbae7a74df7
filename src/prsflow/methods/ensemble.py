"""`method: ensemble`: a non-negative combination of the trait's other scores, fitted on the tuning set."""

from typing import TYPE_CHECKING, override

from prsflow.methods.base import MethodOptions, MethodRequirements, WeightMethod

if TYPE_CHECKING:
    from prsflow.domain.results import ResultTables
    from prsflow.domain.weights import Weights
    from prsflow.methods.context import FitContext


class Ensemble(WeightMethod[MethodOptions]):
    name = "ensemble"
    description = "a non-negative lasso combination of candidate scores, fitted on the tuning data"
    accepts_sumstats = False
    combines_scores = True

    @override
    def get_requirements(self, options: MethodOptions) -> MethodRequirements:
        return MethodRequirements(tuning=True)

    @override
    def fit(self, context: FitContext, name: str, options: MethodOptions) -> tuple[Weights, ResultTables]:
        from prsflow.methods.stacking import stack_candidates

        candidates = context.list_ensemble_candidates()
        scores = context.evaluate_candidates(name, candidates)
        return stack_candidates(candidates, *context.get_tuning(name).balance_ancestries(scores))

    @override
    def describe(self, options: MethodOptions, source: str) -> str:
        return self.description
