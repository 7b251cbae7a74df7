"""Compare the accuracy and time of prsflow's scores, LDpred2-auto and VIPRS, on the same training samples.

python -m benchmarks.accuracy --peers DIR
"""

import argparse
import secrets
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.accuracy_peers import LDpred2, Viprs, write_ld_genotypes
from prsflow.core.arrays import Floats, Integers
from prsflow.core.parallel import count_available_cores
from prsflow.domain.genotypes.dataset import Genotypes
from prsflow.domain.settings import QualityControlSettings
from prsflow.domain.traits import DISCOVERY, TARGET, TUNING, TrainingTrait, TraitData
from prsflow.domain.weights import Weights
from prsflow.gwas.association import run_gwas
from prsflow.io.genotypes.opening import open_genotypes
from prsflow.ld.matrix import open_ld, write_ld
from prsflow.methods.fitting import fit_weights
from prsflow.methods.settings import ScoreSettings, create_default_scores
from prsflow.scoring.scores import compute_scores
from prsflow.simulate.cohort import simulate_cohort
from prsflow.simulate.traits import compute_frequencies, simulate_traits
from prsflow.stats.outcome_families import BINARY, QUANTITATIVE
from prsflow.stats.outcomes import Outcome

# The simulated column, and the fraction of variants that are causal.
ARCHITECTURES = {
    "Sparse (0.2% causal)": ("height", 0.002),
    "Dense (5% causal)": ("height", 0.05),
    "Infinitesimal": ("height", 1.0),
    "Binary (10% cases, 1% causal)": ("t2d", 0.01),
}
DURATIONS: dict[tuple[str, str], list[float]] = defaultdict(list)  # Seconds, by tool and step.


@contextmanager
def record_duration(tool: str, step: str) -> Iterator[None]:
    start_time = time.perf_counter()
    yield
    DURATIONS[tool, step].append(time.perf_counter() - start_time)


@dataclass(frozen=True)
class SplitCohort:
    """A cohort of one population, because the peers do not adjust LD for ancestry."""

    directory: Path
    genotypes: Genotypes
    variant_indices: Integers
    sets: np.ndarray
    threads: int

    @classmethod
    def from_simulation(
        cls, directory: Path, training_count: int, variant_count: int, seed: int, threads: int
    ) -> SplitCohort:
        """Split `training_count` samples 7 to 1, as by default, and add a target of the same size."""
        simulate_cohort(
            directory,
            people=2 * training_count,
            variants=variant_count,
            populations=1,
            relatives=0,
            seed=seed,
            threads=threads,
        )
        genotypes = open_genotypes([directory / "cohort.bed"])
        frequency = compute_frequencies(genotypes, np.arange(variant_count), threads)
        variant_indices = np.flatnonzero(np.minimum(frequency, 1 - frequency) >= QualityControlSettings().maf)
        tuning_count = training_count // 8
        sets = np.repeat(
            [DISCOVERY, TUNING, TARGET], [training_count - tuning_count, tuning_count, training_count]
        )
        return cls(directory, genotypes, variant_indices, sets, threads)

    @property
    def training_indices(self) -> Integers:
        return np.flatnonzero(self.sets != TARGET)

    def simulate_trait(self, column: str, causal_fraction: float, seed: int) -> tuple[TraitData, Weights]:
        """Return the trait and its true weights."""
        simulated = simulate_traits(
            self.genotypes, seed=seed, threads=self.threads, causal_share=causal_fraction
        )
        outcome = Outcome(
            BINARY if column == "t2d" else QUANTITATIVE, simulated.phenotypes[column].to_numpy(float)
        )
        indices, covariates = np.arange(len(self.sets)), simulated.phenotypes[["age", "sex"]].to_numpy(float)
        return TraitData(column, indices, outcome, covariates, ("age", "sex"), indices), simulated.weights[
            column
        ]

    def write_statistics(self, statistics: pd.DataFrame) -> Path:
        names = {"chromosome": "CHR", "id": "SNP", "position": "POS"}
        names |= {"effect_allele": "A1", "other_allele": "A2"}
        names |= {"frequency": "MAF", "n_effective": "N", "beta": "BETA", "standard_error": "SE", "z": "Z"}
        table = statistics.join(self.genotypes.variants, on="variant_index")[list(names)].rename(
            columns=names
        )
        table.to_csv(self.directory / "statistics.tsv", sep="\t", index=False)
        return self.directory / "statistics.tsv"

    def to_weights(self, effects_by_id: pd.Series) -> Weights:
        variant_ids = self.genotypes.variants["id"].iloc[self.variant_indices]
        effects = effects_by_id.reindex(variant_ids).fillna(0).to_numpy()
        return Weights.from_effects(self.variant_indices, effects, np.full(len(effects), np.nan))


def compute_incremental_r2(trait: TraitData, score: Floats) -> float:
    def compute_residual_variance(*columns: Floats) -> float:
        design = np.column_stack([np.ones(len(trait)), *columns])
        return float(np.var(trait.outcome.value - design @ np.linalg.lstsq(design, trait.outcome.value)[0]))

    full_variance = compute_residual_variance(trait.covariates, score[trait.sample_indices])
    return (compute_residual_variance(trait.covariates) - full_variance) / compute_residual_variance()


def fit_prsflow_weights(
    cohort: SplitCohort, trait: TrainingTrait, statistics: list[pd.DataFrame], seed: int
) -> dict[str, Weights]:
    """Fit the default scores; then `bayes` alone, to time it; then `bayes` on the GWAS as if external."""
    scores_by_tool = {
        "prsflow, default scores": create_default_scores(),
        "prsflow, bayes": {"bayes": ScoreSettings(method="bayes")},
        "prsflow, summary only": {"summary only": ScoreSettings(method="bayes", sumstats="statistics.tsv")},
    }
    ld = open_ld([cohort.directory / "ld"])
    weights: dict[str, Weights] = {}
    for tool, scores in scores_by_tool.items():
        with record_duration(tool, "Fit"):
            weights |= fit_weights(
                genotypes=cohort.genotypes,
                ld=ld,
                scores=scores,
                trait=trait,
                discovery=statistics[0],
                training=statistics[1],
                external_statistics={"summary only": statistics[1]},
                external_weights={},
                seed=seed,
                threads=cohort.threads,
            ).weights
    return weights


def measure_accuracy(
    cohort: SplitCohort, peers: list[LDpred2 | Viprs], architecture: str, seed: int
) -> dict[str, float]:
    """Simulate one trait, and return each score's incremental R2 in the target."""
    trait, true_weights = cohort.simulate_trait(*ARCHITECTURES[architecture], seed)
    training = TrainingTrait(trait.take(cohort.training_indices), cohort.sets)
    statistics = run_gwas(
        cohort.genotypes, cohort.variant_indices, [training.discovery, training.data], cohort.threads
    )
    weights = fit_prsflow_weights(cohort, training, statistics, seed)
    statistics_path = cohort.write_statistics(statistics[1])
    for peer in peers:
        with record_duration(peer.name, "Fit"):
            weights[peer.name] = cohort.to_weights(peer.fit_effects(statistics_path))
    weights["True genetic value"] = true_weights
    scores = compute_scores(cohort.genotypes, list(weights.values()), cohort.threads)
    target = trait.take(cohort.sets == TARGET)
    return {
        name: compute_incremental_r2(target, score) for name, score in zip(weights, scores.T, strict=True)
    }


def compute_ld(cohort: SplitCohort, peers: list[LDpred2 | Viprs], seed: int) -> None:
    def write_prsflow_ld(variant_indices: Integers) -> None:
        path, sample_indices = cohort.directory / "ld", cohort.training_indices
        write_ld(path, cohort.genotypes, variant_indices, sample_indices, seed=seed, threads=cohort.threads)

    write_prsflow_ld(cohort.variant_indices[:1000])  # Keeps kernel compilation out of the timing.
    with record_duration("prsflow, bayes", "LD"):
        write_prsflow_ld(cohort.variant_indices)
    training = cohort.genotypes.select_samples(cohort.training_indices)
    write_ld_genotypes(cohort.directory, training, cohort.variant_indices)
    for peer in peers:
        with record_duration(peer.name, "LD"):
            peer.compute_ld()


def format_markdown(table: pd.DataFrame, index_header: str) -> str:
    lines = [[index_header, *table.columns], ["---"] * (1 + table.shape[1])]
    lines += [[name, *cells] for name, cells in table.iterrows()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n"


def print_report(accuracy: pd.DataFrame) -> None:
    ratio = accuracy["ensemble"] / accuracy[[LDpred2.name, Viprs.name]].max(axis=1)
    table = accuracy.map("{:.4f}".format).assign(**{"ensemble / better peer": ratio.map("{:.1%}".format)})
    print(format_markdown(table, "Mean incremental R2"))
    print(f"Lowest ratio {ratio.min():.1%}; mean ratio {ratio.mean():.1%}.\n")
    seconds = pd.Series({key: np.median(values) for key, values in DURATIONS.items()}).unstack()[
        ["LD", "Fit"]
    ]
    seconds["LD"] = seconds["LD"].fillna(seconds.loc["prsflow, bayes", "LD"])
    print(format_markdown(seconds.assign(Both=seconds.sum(axis=1)).map("{:.1f}".format), "Median seconds"))
    print("The peers' times include process start-up. prsflow's are of library calls.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the directory that install-peers.sh wrote")
    parser.add_argument("--people", dest="training_count", type=int, default=10_000, help="training samples")
    parser.add_argument("--variants", dest="variant_count", type=int, default=22_000)
    parser.add_argument("--repeats", type=int, default=3, help="traits simulated for each row of the table")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="default: random")
    parser.add_argument("--threads", type=int, default=count_available_cores())
    options = parser.parse_args()
    training_count, variant_count, seed = options.training_count, options.variant_count, options.seed
    print(f"{training_count:,} training samples, {variant_count:,} variants, seed {seed}\n", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        cohort = SplitCohort.from_simulation(
            Path(directory), training_count, variant_count, seed, options.threads
        )
        peer_arguments = options.peers.resolve(), cohort.directory, options.threads
        peers: list[LDpred2 | Viprs] = [LDpred2(*peer_arguments), Viprs(*peer_arguments)]
        compute_ld(cohort, peers, seed)
        seeds = iter(range(seed + 1, seed + 1 + options.repeats * len(ARCHITECTURES)))
        means = {
            architecture: pd.DataFrame(
                [measure_accuracy(cohort, peers, architecture, next(seeds)) for _ in range(options.repeats)]
            ).mean()
            for architecture in ARCHITECTURES
        }
    print_report(pd.DataFrame(means).T)


if __name__ == "__main__":
    main()
