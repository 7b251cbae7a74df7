"""Measure the accuracy, within each of two ancestries, of scores from several external GWAS.

python -m benchmarks.accuracy_ancestry --peers DIRECTORY [--seeds 11 12] [--work DIRECTORY]

Accuracy is the heritability times the r2 with the true genetic value, outside the tuning sets. prsflow runs
as a workflow. Each peer's two scores are mixed at best in each ancestry, by the true genetic value.
"""

import argparse
import resource
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from scipy.special import ndtr

from benchmarks.accuracy import format_markdown
from benchmarks.accuracy_peers import LDpred2, PrsCsx, write_ld_genotypes
from prsflow.core.arrays import Floats
from prsflow.core.parallel import count_available_cores
from prsflow.domain.weights import Weights
from prsflow.io.genotypes.opening import open_genotypes
from prsflow.ld.matrix import open_ld, write_ld
from prsflow.methods.bayesian.joint import fit_joint
from prsflow.scoring.scores import compute_scores
from prsflow.simulate.study import simulate_study

HERITABILITY = 0.3
TUNING_COUNT = 600
CORRUPTED_FRACTION = 0.01
POPULATION_BY_GWAS = {"a": "eur", "b": "afr"}  # prstools knows populations by these names only.
DEFAULT_SCORE = "prsflow, default"


def get_children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class Study:
    """A simulated study in `directory`, which is reused if it exists."""

    def __init__(self, directory: Path, seed: int, threads: int, trait_correlation: float = 0.7) -> None:
        self.directory, self.seed, self.threads = directory, seed, threads
        if not (directory / "config.yaml").exists():
            settings = {"heritability": HERITABILITY, "trait_correlation": trait_correlation}
            simulate_study(directory, seed=seed, threads=threads, **settings)
        self.phenotypes = self.read_table("phenotypes.tsv")
        self.genetic_values = self.read_table("truth.tsv")["height"].to_numpy()
        first, second = (np.flatnonzero(self.phenotypes["ancestry"] == name) for name in "AB")
        self.targets = {"A": first[TUNING_COUNT:], "B": second[TUNING_COUNT:]}
        self.tuning_sets = {
            "A": first[:TUNING_COUNT],
            "B": second[:TUNING_COUNT],
            "both": np.r_[first[: TUNING_COUNT // 2], second[: TUNING_COUNT // 2]],
        }

    def read_table(self, name: str) -> pd.DataFrame:
        return pd.read_csv(self.directory / name, sep="\t")

    def write_table(self, table: pd.DataFrame, name: str) -> str:
        table.to_csv(self.directory / name, sep="\t", index=False)
        return name

    def compute_r2(self, scores: Floats) -> pd.Series:
        """Return the accuracy of the best linear combination of the columns of `scores`, by ancestry."""
        accuracy = {}
        for ancestry, indices in self.targets.items():
            centered, truth = scores[indices] - scores[indices].mean(axis=0), self.genetic_values[indices]
            fitted = centered @ np.linalg.lstsq(centered, truth)[0]
            accuracy[ancestry] = HERITABILITY * fitted.var() / truth.var()
        return pd.Series(accuracy)

    def run_prsflow(self, scores: dict[str, Any], tuning_set: str | None = "both") -> pd.DataFrame:
        """Return each score's accuracy. With a `tuning_set`, the scores include their ensemble."""
        config = {"genotypes": "cohort.bed", "samples": "samples.tsv", "output": "results", "seed": self.seed}
        config |= {"traits": {"height": {"type": "quantitative"}}, "scores": scores}
        sets = np.full(len(self.phenotypes), "target", object)
        if tuning_set == "statistics":
            config |= {"scores": {"ensemble": {"method": "ensemble"}, **scores}, "split": {"tuning": 0}}
        elif tuning_set:
            sets[self.tuning_sets[tuning_set]] = "tuning"
            config |= {"scores": {"ensemble": {"method": "ensemble"}, **scores}, "split": {"column": "set"}}
        self.write_table(self.phenotypes.assign(set=sets), "samples.tsv")
        (self.directory / "study.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        target = "results/individuals/scores.tsv.gz"
        command = [Path(sys.executable).with_name("prsflow"), "run", "study.yaml", "--cores", self.threads]
        subprocess.run([*map(str, command), target], cwd=self.directory, check=True, capture_output=True)
        table = self.read_table(target).set_index("IID").loc[self.phenotypes["IID"]]
        accuracy = {name.removeprefix("height."): self.compute_r2(table[[name]].to_numpy()) for name in table}
        return pd.DataFrame(accuracy).T

    def run_peers(self, install_directory: Path) -> tuple[pd.DataFrame, float]:
        """Return the peers' accuracy, and PRS-CSx's CPU seconds. Their effects are kept for later runs."""
        path = self.directory / "peer_effects.pkl"
        if not path.exists():
            pd.to_pickle(self._fit_peers(install_directory), path)
        effects_by_peer, cpu_seconds = pd.read_pickle(path)
        genotypes, accuracy = open_genotypes([self.directory / "cohort.bed"]), {}
        indices, frequency = np.arange(genotypes.variant_count), np.full(genotypes.variant_count, np.nan)
        for name, effects in effects_by_peer.items():
            columns = effects.reindex(genotypes.variants["id"]).fillna(0).to_numpy().T
            weights = [Weights.from_effects(indices, column, frequency) for column in columns]
            accuracy[name] = self.compute_r2(compute_scores(genotypes, weights, self.threads))
        return pd.DataFrame(accuracy).T, cpu_seconds

    def _fit_peers(self, install_directory: Path) -> tuple[dict[str, pd.DataFrame], float]:
        names = {"rsid": "SNP", "effect_allele": "A1", "other_allele": "A2"}
        names |= {"beta": "BETA", "standard_error": "SE", "n": "N"}
        panels, paths, ldpred2_effects = {}, {}, {}
        for gwas, population in POPULATION_BY_GWAS.items():
            directory = self.directory / "peers" / population
            directory.mkdir(parents=True, exist_ok=True)
            panel = open_genotypes([self.directory / f"panel_{gwas}.bed"])
            statistics = self.read_table(f"gwas_{gwas}.tsv.gz").rename(columns=names).set_index("SNP")
            frequency = panel.compute_moments(np.arange(panel.variant_count)).frequency
            is_common = np.minimum(frequency, 1 - frequency) > 0.01
            indices = np.flatnonzero(is_common & panel.variants["id"].isin(statistics.index))
            panels[population], paths[population] = (panel, indices), directory / "statistics.tsv"
            statistics = statistics.loc[panel.variants["id"].iloc[indices], list(names.values())[1:]]
            statistics.rename_axis("SNP").to_csv(paths[population], sep="\t")
            write_ld_genotypes(directory, panel, indices)
            ldpred2 = LDpred2(install_directory, directory, self.threads)
            ldpred2.compute_ld()
            ldpred2_effects[population] = ldpred2.fit_effects(paths[population], with_safeguards=True)
        prscsx = PrsCsx(install_directory, self.directory / "peers", self.threads)
        prscsx.write_ld(panels)
        start = get_children_cpu_seconds()
        effects = {PrsCsx.name: prscsx.fit_effects(paths, self.directory / "cohort")}
        return effects | {LDpred2.name: pd.DataFrame(ldpred2_effects)}, get_children_cpu_seconds() - start


def describe_gwas(name: str, path: str | None = None) -> dict[str, str]:
    """Return an entry of `sumstats`, with the panel that the peers use."""
    return {"path": path or f"gwas_{name}.tsv.gz", "ld_reference": f"panel_{'b' if name == 'b' else 'a'}.bed"}


def describe_score(*entries: dict[str, str], **settings: str) -> dict[str, Any]:
    return {"method": "bayes", "sumstats": list(entries), "overlap": "none", **settings}


def measure_ensembles(study: Study) -> pd.DataFrame:
    first, second, related = map(describe_gwas, ("a", "b", "related"))
    joint, separate = (
        {"joint": describe_score(first, second)},
        {"a": describe_score(first), "b": describe_score(second)},
    )
    extended = {"joint": describe_score(first, second, related, annotations="annotations.tsv")}
    scenarios = {
        DEFAULT_SCORE: (joint, "both"),
        "Tuned on A only": (joint, "A"),
        "Tuned on B only": (joint, "B"),
        "Tuned from the statistics": (joint, "statistics"),
        "Two separate scores, tuned on B only": (separate, "B"),
        "With a related trait and an annotation": (extended, "both"),
    }
    return pd.DataFrame(
        {name: study.run_prsflow(*arguments).loc["ensemble"] for name, arguments in scenarios.items()}
    ).T


def time_joint_fit(study: Study) -> float:
    """Return the CPU seconds of reading both GWAS and fitting them, given their LD."""
    genotypes, ld = open_genotypes([study.directory / "cohort.bed"]), {}
    for name in POPULATION_BY_GWAS:
        panel, path = open_genotypes([study.directory / f"panel_{name}.bed"]), study.directory / f"{name}.ld"
        write_ld(
            path, panel, np.arange(panel.variant_count), np.arange(panel.sample_count), seed=1, threads=1
        )
        ld[name] = open_ld([path])
    start, members = time.process_time(), []
    for name in POPULATION_BY_GWAS:
        table = study.read_table(f"gwas_{name}.tsv.gz").rename(columns={"n": "n_effective"})
        table["variant_index"] = pd.Index(genotypes.variants["id"]).get_indexer(table["rsid"])
        members.append((table.assign(z=table["beta"] / table["standard_error"]), ld[name]))
    fit_joint(members, None, random=np.random.default_rng(study.seed), threads=1)
    return time.process_time() - start


def corrupt_statistics(study: Study, kind: str) -> str:
    """Write the first GWAS with errors in 1% of its rows, which the file's own columns do not reveal."""
    table, rng = study.read_table("gwas_a.tsv.gz"), np.random.default_rng(study.seed)
    z = (table["beta"] / table["standard_error"]).to_numpy(copy=True)
    rows = rng.choice(len(z), round(CORRUPTED_FRACTION * len(z)), replace=False)
    z[rows] = {
        "flipped": -z[rows],
        "shuffled": rng.choice(z, len(rows)),
        "random": rng.normal(0, 5, len(rows)),
    }[kind]
    return study.write_table(
        table.assign(beta=z * table["standard_error"], p_value=2 * ndtr(-np.abs(z))), f"{kind}.tsv"
    )


def measure_robustness(study: Study) -> pd.DataFrame:
    """`study` has a second trait that is unrelated. The scores have the first GWAS's effects."""
    first, second, unrelated = map(describe_gwas, ("a", "b", "related"))
    annotations = study.read_table("annotations.tsv")
    shifted = np.roll(annotations["regulatory"], len(annotations) // 2)
    null_path = study.write_table(annotations.assign(regulatory=shifted), "null_annotations.tsv")
    scores = {
        "Clean": describe_score(first, second),
        "A null annotation": describe_score(first, second, annotations=null_path),
        "An unrelated trait": describe_score(first, second, unrelated),
    }
    for kind in ("flipped", "shuffled", "random"):
        scores[f"Errors in z: {kind}"] = describe_score(
            describe_gwas("a", corrupt_statistics(study, kind)), second
        )
    return study.run_prsflow(scores, None)


def print_table(tables: list[pd.DataFrame], baseline_rows: list[str], baseline_name: str) -> None:
    """Print the mean of `tables`, and its ratio to the best of `baseline_rows` in each ancestry."""
    means = pd.concat(tables).groupby(level=0, sort=False).mean()
    ratios = means / means.loc[baseline_rows].max()
    ratios = ratios.assign(Mean=ratios.mean(axis=1)).add_suffix(f" / {baseline_name}")
    print(format_markdown(means.map("{:.4f}".format).join(ratios.map("{:.1%}".format)), "R2"), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the directory that install-peers.sh wrote")
    parser.add_argument("--seeds", type=int, nargs="+", default=[secrets.randbelow(10**6) for _ in range(3)])
    parser.add_argument("--work", type=Path, help="keeps the studies and the peers' effects for another run")
    parser.add_argument("--threads", type=int, default=count_available_cores())
    options = parser.parse_args()
    print(f"Seeds {options.seeds}\n", flush=True)
    accuracy, robustness, cpu_seconds = [], [], []
    with tempfile.TemporaryDirectory() as temporary:
        for seed in options.seeds:
            directory = (options.work or Path(temporary)).resolve()
            study = Study(directory / str(seed), seed, options.threads)
            peer_accuracy, peer_seconds = study.run_peers(options.peers.resolve())
            accuracy.append(pd.concat([peer_accuracy, measure_ensembles(study)]))
            cpu_seconds.append([peer_seconds, time_joint_fit(study)])
            robustness.append(measure_robustness(Study(directory / f"{seed}u", seed, options.threads, 0)))
    print_table(accuracy, [PrsCsx.name, LDpred2.name], "better peer")
    print_table(robustness, ["Clean"], "clean")
    peer_seconds, own_seconds = np.median(cpu_seconds, axis=0)
    print(
        f"Median CPU seconds, given the LD: {own_seconds:.1f} for the joint fit, and {peer_seconds:.0f} for"
    )
    print(f"{PrsCsx.ITERATIONS:,} iterations of PRS-CSx. The ratio is {peer_seconds / own_seconds:.0f}.")


if __name__ == "__main__":
    main()
