"""Simulate the small cohort in this directory and store the results of plink2 and R's coxph.

Run from the repository's root, with plink2 and Rscript on the path. The stored results are those of
PLINK v2.00a3.5 and R's survival 3.5.3.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from prsflow.domain.genotypes.blocks import Calls
from prsflow.io.genotypes.bed import write_bed

DIRECTORY = Path(__file__).parent
SAMPLE_COUNT, VARIANT_COUNT = 2001, 80
COX_SCRIPT = """
library(survival)
samples <- read.delim("samples.tsv.gz"); counts <- read.delim(commandArgs(TRUE)[1])
fits <- sapply(counts, function(g) coef(summary(
  coxph(Surv(entry, years, event) ~ g + age + sex + pc, samples, ties = "efron")))["g", c(1, 3)])
write.table(data.frame(beta = fits[1, ], standard_error = fits[2, ]), "coxph.tsv",
            sep = "\t", quote = FALSE, row.names = FALSE)
"""


def simulate_cohort():
    rng = np.random.default_rng(2024)
    second_population = rng.random(SAMPLE_COUNT) < 0.3
    first_frequency = rng.uniform(0.05, 0.95, (VARIANT_COUNT, 1))
    second_frequency = np.clip(first_frequency + rng.normal(0, 0.15, first_frequency.shape), 0.01, 0.99)
    counts = rng.binomial(2, np.where(second_population, second_frequency, first_frequency))
    age, sex = rng.integers(40, 70, SAMPLE_COUNT), rng.integers(1, 3, SAMPLE_COUNT)
    effects = np.r_[1.3, -0.9, 0.6, -0.4, 0.3, 0.2, np.zeros(VARIANT_COUNT - 6)]
    risk = (
        effects @ (counts - counts.mean(axis=1, keepdims=True)) + 0.05 * (age - 55) + 0.6 * second_population
    )
    onset, censoring_time = 12 * rng.exponential(np.exp(-risk)), rng.uniform(1, 12, SAMPLE_COUNT)
    years = np.ceil(np.minimum(onset, censoring_time))
    samples = {
        "IID": [f"p{index}" for index in range(SAMPLE_COUNT)],
        "age": age,
        "sex": sex,
        "pc": np.round(second_population + rng.normal(0, 0.1, SAMPLE_COUNT), 3),
        "height": np.round(170 + 4 * (risk + rng.normal(size=SAMPLE_COUNT)), 1),
        "disease": (risk + rng.logistic(size=SAMPLE_COUNT) > 2).astype(int),
        "event": (onset < censoring_time).astype(int),
        "years": years,
        "entry": np.floor(years * rng.random(SAMPLE_COUNT) * (rng.random(SAMPLE_COUNT) < 0.5)),
    }
    return counts, pd.DataFrame(samples)


def main(scratch):
    counts, samples = simulate_cohort()
    write_bed(DIRECTORY / "cohort.bed", [Calls.from_counts(counts)])
    (DIRECTORY / "cohort.bim").write_text(
        "".join(f"1\trs{n}\t0\t{n}\tA\tG\n" for n in range(1, VARIANT_COUNT + 1))
    )
    (DIRECTORY / "cohort.fam").write_text("".join(f"0 {name} 0 0 0 -9\n" for name in samples["IID"]))
    samples.to_csv(
        DIRECTORY / "samples.tsv.gz", sep="\t", index=False, compression={"method": "gzip", "mtime": 0}
    )

    plink = f"plink2 --bfile cohort --threads 1 --out {scratch}/out".split()
    glm = "--1 --pheno samples.tsv.gz --pheno-name height disease --covar-name age sex pc"
    glm += " --covar-variance-standardize --glm hide-covar omit-ref log10 cols=beta,se,p"
    subprocess.run([*plink, *glm.split()], cwd=DIRECTORY, check=True)
    (DIRECTORY / "height.glm.linear").write_text((scratch / "out.height.glm.linear").read_text())
    (DIRECTORY / "disease.glm.logistic").write_text((scratch / "out.disease.glm.logistic.hybrid").read_text())
    pd.DataFrame(counts.T).to_csv(scratch / "g", sep="\t", index=False)
    (scratch / "cox.R").write_text(COX_SCRIPT)
    subprocess.run(["Rscript", scratch / "cox.R", scratch / "g"], cwd=DIRECTORY, check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
