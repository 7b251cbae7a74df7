#!/usr/bin/env bash
# Install the programs that the benchmarks compare with, unless they are there: bash install-peers.sh DIR UV
set -euo pipefail
peers=$(realpath -m "${1:?Name a directory for the peers.}")
uv=${2:?Name the uv program.}

missing=()
# Without libopenblas0, Debian's plink2 and R run on the reference BLAS, several times slower.
for package in plink2 plink1.9 libopenblas0 r-base-core r-cran-survival r-cran-proc; do
    [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
        missing+=("$package")
done
if ((${#missing[@]})); then
    as_root=()
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update --quiet
    "${as_root[@]}" apt-get install --quiet --yes --no-install-recommends "${missing[@]}"
fi

mkdir -p "$peers"
if [[ ! -d $peers/bigsnpr/lib/R/library/bigsnpr ]]; then
    if ! command -v micromamba >/dev/null; then
        echo "LDpred2 comes from conda-forge. Put micromamba on the PATH, then run this again." >&2
        exit 1
    fi
    micromamba create --quiet --yes --prefix "$peers/bigsnpr" --override-channels --channel conda-forge r-bigsnpr
fi

# VIPRS has no build for Python 3.14.
[[ -x $peers/viprs/bin/python ]] || "$uv" venv --quiet --python ">=3.11,<3.14" "$peers/viprs"
"$uv" pip install --quiet --python "$peers/viprs/bin/python" viprs==0.1.5 gnomon-pgs==0.2.0

[[ -x $peers/prstools/bin/python ]] || "$uv" venv --quiet --python ">=3.11,<3.14" "$peers/prstools"
"$uv" pip install --quiet --python "$peers/prstools/bin/python" prstools==0.0.84
