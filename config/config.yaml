# The demo, and an example to copy. The workflow simulates results/demo-data when it is missing.
# README.md beside this file describes every key.
output: results/demo
seed: 1
genotypes: results/demo-data/cohort.bed
samples: results/demo-data/phenotypes.tsv
covariates: [age, sex]
pcs: 10
traits:
  height: {type: quantitative}
  t2d: {type: binary, prevalence: 0.1}
  cad: {type: survival, column: cad_event, time: cad_years, competing: cad_death}
split: {target: 0.2, tuning: 0.1}
scores:
  ensemble: {method: ensemble}
  bayes: {method: bayes}
  ct: {method: clump_threshold}
  published: {weights: results/demo-data/published.txt.gz, traits: [t2d], overlap: none}
groups: [ancestry, sex]
bootstrap: {replicates: 1000, jobs: 2}
