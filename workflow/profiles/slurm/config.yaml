# Used by `prsflow run --slurm`. Options on the command line override these.
executor: slurm
jobs: 100
# The most CPUs that one cluster job requests. A group's steps take turns within it.
cores: 16
local-cores: 2
# A job that ran out of memory or time gets twice as much on each retry.
retries: 2
latency-wait: 60
# The plugin polls at this interval after any job ends, and adds 10 s after each poll at which none did.
slurm-init-seconds-before-status-checks: 5
seconds-between-status-checks: 5
