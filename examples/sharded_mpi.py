"""Each rank keeps some rows of a table, and a later run may have any number of ranks.

mpirun -n 3 python examples/sharded_mpi.py DIRECTORY_OR_URL
"""

import sys

import numpy as np
from mpi4py import MPI

import ckptstore

rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
first, end = 1000 * rank // size, 1000 * (rank + 1) // size
rows = np.zeros((end - first, 8), np.float32)
state = {"table": ckptstore.Sharded(rows, offset=(first, 0), global_shape=(1000, 8))}

with ckptstore.Store(sys.argv[1], keep_last=2, group="mpi") as store:
    resumed = store.restore(state)
    step = resumed.step + 1 if resumed else 1
    rows += np.arange(first, end)[:, None]
    store.save_async(step, state)
