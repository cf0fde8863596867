"""The executors that a job's tasks can run on."""

import contextlib
import functools
import multiprocessing
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

import cloudpickle

from trajstore._base import cores, optional, system, text
from trajstore._history import open_files
from trajstore.errors import UsageError, UsageTypeError
from trajstore.trajectory.map.jobs import MapJob, Task, run_pickled


class Pool(NamedTuple):
    submit: Callable[[Task], Future[list[Any]]]
    workers: int


@contextlib.contextmanager
def opened(executor: Any, job: MapJob, ray_options: Mapping[str, Any] | None) -> Iterator[Pool]:
    title = job.history.title
    if ray_options and executor != "ray":
        raise UsageError(f"{title}: `ray_options` need executor='ray', found {executor!r}.")
    with contextlib.ExitStack() as stack:
        if executor == "threads":
            executor = stack.enter_context(ThreadPoolExecutor(cores.share()))
        elif executor == "processes":
            # A fork of a process that has run TensorFlow or JAX hangs.
            spawn = multiprocessing.get_context("spawn")
            count = min(cores.share(), system.MOST_PROCESSES)
            executor = stack.enter_context(ProcessPoolExecutor(count, spawn))
        if executor is None:
            yield Pool(functools.partial(_here, job), 1)
        elif executor == "ray":
            yield _ray_pool(job, {"num_cpus": 1, **(ray_options or {})})
        elif isinstance(executor, Executor):
            local = isinstance(executor, ThreadPoolExecutor)
            call: Any = (job.run,) if local else (run_pickled, job.id, _pickled(job))
            workers = getattr(executor, "_max_workers", None) or cores.share()
            yield Pool(functools.partial(executor.submit, *call), workers)
        else:
            raise UsageError(
                f"{title}: `executor` must be 'threads', 'processes', 'ray' or a "
                f"concurrent.futures.Executor, found {executor!r:.80}."
            )


def _here(job: MapJob, task: Task) -> Future[list[Any]]:
    done: Future[list[Any]] = Future()
    done.set_result(job.run(task))
    return done


def _pickled(job: MapJob) -> bytes:
    open_files.drain(job.history.location)
    try:
        return bytes(cloudpickle.dumps(job))
    except Exception as error:
        raise UsageTypeError(
            f"{job.history.title}: the function cannot be sent to another process "
            f"({text.first_line(error)}). Make what it needs inside it, or use 'threads'."
        ) from None


def _ray_pool(job: MapJob, options: dict[str, Any]) -> Pool:
    ray = optional.load("ray", "executor='ray'")
    pickled, remote = ray.put(_pickled(job)), ray.remote(run_pickled).options(**options)
    cluster = ray.cluster_resources()
    needs = {"CPU": options["num_cpus"], "GPU": options.get("num_gpus")}
    workers = min((cluster.get(kind, 0) // n for kind, n in needs.items() if n), default=1)
    if workers < 1:
        text.warn(
            f"{job.history.title}: the cluster has no room for {options}; waiting for it to grow."
        )
    return Pool(lambda task: remote.remote(job.id, pickled, task).future(), max(1, int(workers)))
