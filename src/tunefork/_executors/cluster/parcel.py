"""The job in the form in which it goes to the nodes."""

from __future__ import annotations

import io
import os
import pickle
import site
import sys
from dataclasses import replace

import ray

from tunefork._executors.cluster.host import Orders
from tunefork._executors.local.launchers import libraries_for
from tunefork._worker.job import Job, write_job


class Parcel:
    """The job is pickled once, into Ray's object store, and each node fetches it once."""

    def __init__(self, job: Job, threads: int) -> None:
        shell = replace(job, trainable=print, parameters={}, objects=(), import_path=_own_folders(job))
        self.orders = pickle.dumps(Orders(shell, libraries_for(job), threads))
        file = io.BytesIO()
        # Each node has its own import path and working directory.
        write_job(replace(job, import_path=[], directory=os.curdir), file)
        self.job = ray.put(file.getvalue())


def _own_folders(job: Job) -> list[str]:
    """The import path without the driver's Python and packages, which must not hide those of a node."""
    homes = (sys.base_prefix, sys.prefix)
    installed = [*site.getsitepackages(), site.getusersitepackages()]
    installed += [os.path.join(home, lib) for home in homes for lib in ("lib", sys.platlibdir)]
    inside = tuple(os.path.join(folder, "") for folder in installed)
    return [entry for entry in job.import_path if not os.path.join(entry, "").startswith(inside)]
