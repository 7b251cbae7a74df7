"""The inputs of a weight method, and the evaluation of its candidates on the tuning data.

Nothing here holds a target outcome.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import pandas as pd

from prsflow.core.errors import InputError
from prsflow.core.random import create_random_stream
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.traits import TrainingTrait, TraitData
from prsflow.domain.weights import Weights
from prsflow.ld.matrix import LDMatrix
from prsflow.methods.base import Candidate
from prsflow.methods.registry import METHODS
from prsflow.methods.settings import (
    NO_TUNING_HINT,
    ScoreSettings,
    can_tune_from_statistics,
    select_ensemble_members,
    validate_tuning_set,
)
from prsflow.methods.tuning import SampleTuning, SummaryTuning, TuningScore


class FitCache:
    """Intermediate results, so that each is computed once however many scores use it."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def get_or_compute[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        if key not in self._values:
            self._values[key] = compute()
        return self._values[key]


@dataclass(frozen=True)
class GwasSource:
    """One GWAS, with the LD to fit it against.

    `statistics` has the columns of `run_gwas`. `individual_data` is given for the study's own GWAS.
    """

    statistics: pd.DataFrame
    ld: LDMatrix
    individual_data: tuple[Genotypes, TraitData] | None
    seed: int
    stream_labels: tuple[str, ...]
    threads: int
    cache: FitCache = field(default_factory=FitCache)
    related: tuple[GwasSource, ...] = ()
    """The other GWAS of a `sumstats` list."""
    label: str = ""
    identity: str = ""
    """See `GwasEntry.identity`."""
    annotations: pd.DataFrame | None = None
    """Indexed by variant_index."""

    def create_random_stream(self, label: str) -> np.random.Generator:
        """Return a generator that depends only on the seed, this GWAS and `label`."""
        return create_random_stream(self.seed, label, *self.stream_labels)


@dataclass(frozen=True)
class FitContext:
    """The inputs common to one trait's scores. `external_gwas` and `external_weights` are keyed by score."""

    genotypes: Genotypes
    ld: LDMatrix
    scores: Mapping[str, ScoreSettings]
    trait: TrainingTrait | None
    discovery_gwas: GwasSource | None
    training_gwas: GwasSource | None
    external_gwas: Mapping[str, GwasSource]
    external_weights: Mapping[str, Weights]
    threads: int
    annotations: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    cache: FitCache = field(default_factory=FitCache)
    _tuning_scores: dict[str, TuningScore] = field(default_factory=dict)

    def get_discovery_gwas(self, name: str) -> GwasSource:
        """Return the score's `sumstats` or the study's GWAS, without the data on which it is tuned."""
        gwas = self._select_gwas(name, self.discovery_gwas)
        if self.trait is not None or self.discovery_gwas is not None:
            return gwas
        subset = self._remove_held_out_fraction(self.external_gwas[name])
        return replace(subset, related=gwas.related, annotations=gwas.annotations)

    def get_training_gwas(self, name: str) -> GwasSource:
        """Return the `sumstats` of the score `name`, or else the GWAS of the discovery and tuning sets."""
        return self._select_gwas(name, self.training_gwas)

    def _select_gwas(self, name: str, study_gwas: GwasSource | None) -> GwasSource:
        entries = self.scores[name].get_gwas_entries(name) if name in self.scores else {}
        members = []
        for key in entries or [name]:
            if (gwas := self.external_gwas.get(key, study_gwas)) is None:
                raise ValueError(f"No summary statistics were passed for '{key}'.")
            members.append(gwas)
        if len(members) == 1 and name not in self.annotations:
            return members[0]
        return replace(members[0], related=tuple(members[1:]), annotations=self.annotations.get(name))

    def with_discovery_only(self, name: str) -> Self:
        """Return a context in which the score `name` has no access to the data on which it is tuned."""
        external_gwas = dict(self.external_gwas)
        if name in external_gwas:
            external_gwas[name] = self.get_discovery_gwas(name)
        return replace(
            self,
            trait=None,
            training_gwas=self.discovery_gwas,
            external_gwas=external_gwas,
            _tuning_scores={},
        )

    def get_tuning(self, name: str) -> SampleTuning | SummaryTuning:
        """Return the tuning set or, without one, the held-out fraction of the score's first GWAS."""
        if self.trait is not None:
            validate_tuning_set(data := self.trait.tuning)
            return SampleTuning(self.genotypes, data, self.trait.pcs, self.threads)
        if not can_tune_from_statistics(self.scores):
            raise InputError(f"A study without traits has no tuning set. Add a trait, or {NO_TUNING_HINT}")
        if self.scores[name].is_ensemble:
            name = next(iter(select_ensemble_members(self.scores)))
        return self._split_statistics(self.external_gwas[name])

    def _split_statistics(self, gwas: GwasSource) -> SummaryTuning:
        """Scores of the same GWAS share one split, or each would be fitted on another's held-out data."""
        return self.cache.get_or_compute(
            ("split", gwas.identity),
            lambda: SummaryTuning.from_statistics(
                gwas.statistics, gwas.ld, gwas.create_random_stream("split")
            ),
        )

    def _remove_held_out_fraction(self, gwas: GwasSource) -> GwasSource:
        def compute() -> GwasSource:
            statistics = self._split_statistics(gwas).get_training_statistics(gwas.statistics)
            return replace(gwas, statistics=statistics, cache=FitCache())

        return gwas.cache.get_or_compute("training subset", compute)

    def evaluate_candidates(self, name: str, candidates: Sequence[Candidate]) -> list[TuningScore]:
        """Evaluate the `candidates` of the score `name`. Results are cached by the candidate's name."""
        pending = [candidate for candidate in candidates if candidate.name not in self._tuning_scores]
        if pending:
            scores = self.get_tuning(name).evaluate([candidate.weights for candidate in pending])
            self._tuning_scores.update(zip([candidate.name for candidate in pending], scores, strict=True))
        return [self._tuning_scores[candidate.name] for candidate in candidates]

    def list_ensemble_candidates(self) -> list[Candidate]:
        """Omit a score whose GWAS another candidate balances between ancestries.

        The tuning set would otherwise shift the ensemble towards its own ancestry.
        """
        members = select_ensemble_members(self.scores)
        by_member = {name: self._list_candidates(name, score) for name, score in members.items()}
        pooled = [
            candidate
            for method in METHODS.values()
            for candidate in method.list_pooled_candidates(
                self, [name for name, score in members.items() if score.weight_method is method]
            )
        ]
        replaced = {
            gwas for candidate in chain(pooled, *by_member.values()) for gwas in candidate.replaced_gwas
        }
        return pooled + [
            candidate
            for name, score in members.items()
            for candidate in by_member[name]
            if candidate.replaced_gwas or not (score.sumstats and score.gwas_entries[0].identity in replaced)
        ]

    def _list_candidates(self, name: str, score: ScoreSettings) -> list[Candidate]:
        if score.weight_method:
            return score.weight_method.list_candidates(self, name, score)
        weights = self.external_weights[name]
        return [Candidate(name, weights, refit=lambda: weights)]
