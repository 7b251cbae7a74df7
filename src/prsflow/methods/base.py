"""The interface of a weight method.

The Snakefile and the config import every method's module, so such a module imports numerical code only
inside `fit` and `list_candidates`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from prsflow.domain.settings import Section

if TYPE_CHECKING:
    from prsflow.domain.results import ResultTables
    from prsflow.domain.weights import Weights
    from prsflow.methods.context import FitContext


class MethodOptions(Section):
    """The keys that a method adds to a score's settings. Every score has them, so all need defaults."""


@dataclass(frozen=True)
class MethodRequirements:
    """The inputs that the workflow must compute before a fit."""

    gwas: bool = False
    """The study's own GWAS, unless the score has `sumstats`."""
    tuning: bool = False
    """A tuning set."""
    correlations: bool = False
    """The banded correlation matrix, in addition to the LD samples' calls."""


@dataclass(frozen=True)
class Candidate:
    """Weights that were fitted without the tuning set, so that it can evaluate them."""

    name: str
    weights: Weights
    refit: Callable[[], Weights]
    """Fit the same model to the discovery and tuning sets together."""
    penalty: float = 1.0
    """The evidence, in standard errors, that an ensemble requires before it includes the candidate."""
    expected_r2: float | None = None
    """The accuracy that the model predicts for itself, if it can."""
    replaced_gwas: frozenset[str] = frozenset()
    """The identities of the GWAS whose scores an ensemble omits: this candidate serves their ancestries."""


class WeightMethod[Options: MethodOptions](ABC):
    """A value of a score's `method`. Subclass it in a module of its own, and list that in the registry.

    The parameter `name` is the score's name, and `options` is its settings: `ScoreSettings` inherits from
    every `options_class`.
    """

    name: ClassVar[str]
    description: ClassVar[str]
    """A noun phrase for the report, which completes "learned from this GWAS by"."""
    options_class: ClassVar[type[MethodOptions]] = MethodOptions
    accepts_sumstats: ClassVar[bool] = True
    needs_sample_size: ClassVar[bool] = False
    """Whether `sumstats` must have a sample size."""
    supports_joint_fit: ClassVar[bool] = False
    """Whether it uses the `related` GWAS and the `annotations` of a `GwasSource`."""
    combines_scores: ClassVar[bool] = False
    """Whether it is an ensemble of the trait's other scores."""

    @abstractmethod
    def get_requirements(self, options: Options) -> MethodRequirements: ...

    @abstractmethod
    def fit(self, context: FitContext, name: str, options: Options) -> tuple[Weights, ResultTables]:
        """Return the final weights, from `context.get_training_gwas(name)`, with tables and diagnostics."""

    def list_candidates(self, context: FitContext, name: str, options: Options) -> list[Candidate]:
        """Return the score's candidates for an ensemble: by default, `fit` on the discovery set."""
        if self.get_requirements(options).tuning:
            raise NotImplementedError(
                f"'{self.name}' uses the tuning set, so it must define list_candidates."
            )
        weights, _ = self.fit(context.with_discovery_only(name), name, options)
        return [Candidate(name, weights, refit=lambda: self.fit(context, name, options)[0])]

    def list_pooled_candidates(self, context: FitContext, names: Sequence[str]) -> list[Candidate]:
        """Return further candidates for an ensemble, each fitted to the GWAS of several scores of `names`."""
        return []

    def describe(self, options: Options, source: str) -> str:
        """Complete the report's sentence "The score was". `source` names the summary statistics."""
        return f"learned from {source} by {self.description}"
