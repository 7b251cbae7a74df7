"""Convert LD blocks to PRS-CSx's HDF5 files. Runs in prstools' environment, which has h5py.

python accuracy_prscsx_ld.py DIRECTORY
"""

import sys
from pathlib import Path

import h5py
import numpy as np

for source in Path(sys.argv[1]).glob("*.npz"):
    with np.load(source) as arrays, h5py.File(source.with_suffix(".hdf5"), "w") as output:
        for name, values in arrays.items():
            output[name] = values
