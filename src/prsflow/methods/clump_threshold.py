"""`method: clump_threshold`: clumping and thresholding (C+T), with `p` and `r2` fixed or tuned on a grid."""

from functools import partial
from itertools import product
from typing import TYPE_CHECKING, override

from pydantic import Field

from prsflow.core.diagnostics import create_info
from prsflow.methods.base import Candidate, MethodOptions, MethodRequirements, WeightMethod

if TYPE_CHECKING:
    from prsflow.domain.results import ResultTables
    from prsflow.domain.weights import Weights
    from prsflow.methods.context import FitContext, GwasSource

R2_GRID = (0.1, 0.2, 0.5)
P_GRID = (5e-8, 1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.05, 0.1, 0.3, 1.0)
# One GWAS yields dozens of grid points, so an ensemble requires more evidence for them than for other scores.
GRID_PENALTY = 2.0


class ClumpOptions(MethodOptions):
    p: float | None = Field(default=None, gt=0, le=1)
    """`clump_threshold`: a fixed p-value threshold. Default: chosen on the tuning set."""
    r2: float | None = Field(default=None, gt=0, le=1)
    """`clump_threshold`: a fixed clumping r2. Default: chosen on the tuning set."""
    window_kb: float | None = Field(default=None, gt=0)
    """`clump_threshold`: the clumping window. Default: 250, or more where the cohort's LD is longer."""


class ClumpThreshold(WeightMethod[ClumpOptions]):
    name = "clump_threshold"
    description = "clumping and thresholding [@clumping]"
    options_class = ClumpOptions

    @override
    def get_requirements(self, options: ClumpOptions) -> MethodRequirements:
        return MethodRequirements(gwas=True, tuning=not (options.p and options.r2))

    @override
    def fit(self, context: FitContext, name: str, options: ClumpOptions) -> tuple[Weights, ResultTables]:
        import numpy as np
        import pandas as pd

        from prsflow.domain.results import ResultTables
        from prsflow.methods.clumping import WINDOWS_KB

        diagnostics = []
        if not options.window_kb and (window_kb := _get_window_kb(context, options)) > WINDOWS_KB[0]:
            template = "LD extends far in these samples, so the clumping window is {window_kb:,} kb."
            diagnostics.append(create_info("long_clump_window", template, window_kb=window_kb))
        if options.p and options.r2:
            return _fit_final(context, name, options, options.r2, options.p), ResultTables(*diagnostics)
        candidates = self.list_candidates(context, name, options)
        scores = context.evaluate_candidates(name, candidates)
        best_index = int(np.argmax([score.correlation if score.sd else -np.inf for score in scores]))
        search = pd.DataFrame(_list_grid_points(options), columns=["r2", "p"]).assign(
            variants=[len(candidate.weights) for candidate in candidates],
            tuning_r2=[score.r2 for score in scores],
            chosen=np.arange(len(scores)) == best_index,
        )
        return candidates[best_index].refit(), ResultTables(*diagnostics, threshold_search=search)

    @override
    def list_candidates(self, context: FitContext, name: str, options: ClumpOptions) -> list[Candidate]:
        gwas, window_kb = context.get_discovery_gwas(name), _get_window_kb(context, options)
        return [
            Candidate(
                f"{name} (r2 {r2:g}, p {p:g})",
                # A weaker variant never displaces a stronger one, so one clumping serves every threshold.
                _clump_and_threshold(gwas, r2, window_kb, clump_p=options.p or 1.0, p=p),
                refit=partial(_fit_final, context, name, options, r2, p),
                penalty=GRID_PENALTY,
            )
            for r2, p in _list_grid_points(options)
        ]

    @override
    def describe(self, options: ClumpOptions, source: str) -> str:
        p = f"p < {options.p:g}" if options.p else "a tuned p-value threshold"
        r2 = f"r² {options.r2:g}" if options.r2 else "a tuned r²"
        return f"{super().describe(options, source)}, with {r2} and {p}"


def _list_grid_points(options: ClumpOptions) -> list[tuple[float, float]]:
    return list(product([options.r2] if options.r2 else R2_GRID, [options.p] if options.p else P_GRID))


def _get_window_kb(context: FitContext, options: ClumpOptions) -> float:
    from prsflow.methods.clumping import estimate_window_kb

    return options.window_kb or context.cache.get_or_compute(
        "window_kb", lambda: estimate_window_kb(context.ld)
    )


def _fit_final(context: FitContext, name: str, options: ClumpOptions, r2: float, p: float) -> Weights:
    gwas = context.get_training_gwas(name)
    return _clump_and_threshold(gwas, r2, _get_window_kb(context, options), clump_p=p, p=p)


def _clump_and_threshold(
    gwas: GwasSource, r2: float, window_kb: float, *, clump_p: float, p: float
) -> Weights:
    from prsflow.methods.clumping import find_clumps

    clumps = gwas.cache.get_or_compute(
        ("clumps", clump_p, r2, window_kb),
        lambda: find_clumps(
            gwas.statistics, gwas.ld, p=clump_p, r2=r2, window_kb=window_kb, threads=gwas.threads
        ),
    )
    return clumps.to_weights(p)
