"""Measures in a second process, since one CUDA error can spoil every later call in its own."""

import contextlib
import multiprocessing
import os
import traceback
from multiprocessing.connection import Connection
from typing import Any

import torch

import complexnorm as cn

from . import clocks, workloads
from .plan import FALLBACK, Task, case_for

_CLOCKS = {"device": clocks.device_time, "eager": clocks.eager_time, "kernels": clocks.kernel_times}
_BACKEND = "COMPLEXNORM_BACKEND"
_TASK_SECONDS = 60  # which includes importing torch, for a process's first task


def measure(task: Task, device: torch.device) -> dict[str, Any]:
    has_kernels = cn.build_info()["cuda" if device.type == "cuda" else "cpu_isa"] is not None
    if has_kernels == (task.contender == FALLBACK):
        raise RuntimeError(f"the kernels are {'loaded' if has_kernels else 'missing'}")
    torch.manual_seed(0)
    case = case_for(task.case, device)
    work = workloads.make(task.contender, case, device)
    return {
        **_CLOCKS[task.figure](work, device),
        "shape": case.shape,
        "nbytes": case.nbytes,
        "steps in a round": work.steps,
        "exceeds L2": work.input_bytes > workloads.cache_bytes(device),
        "implementation": work.implementation,
    }


def _serve(connection: Connection, device: torch.device) -> None:
    with contextlib.suppress(EOFError):
        while True:
            task = connection.recv()
            try:
                result = measure(task, device)
            except Exception as error:
                summary = f"{type(error).__name__}: {error}".splitlines()[0]
                result = {"error": summary, "traceback": traceback.format_exc()}
            connection.send(result)


class Worker:
    """Keeps one process, until a task fails in it or needs the other backend."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._process: multiprocessing.process.BaseProcess | None = None
        self._fallback = False

    def run(self, task: Task) -> dict[str, Any]:
        """The task's figures, or else an "error"."""
        fallback = task.contender == FALLBACK
        if self._process is None or fallback != self._fallback:
            self.close()
            self._start(fallback)
        result: dict[str, Any] = {"error": f"no answer within {_TASK_SECONDS} s"}
        try:
            self._connection.send(task)
            if self._connection.poll(_TASK_SECONDS):
                result = self._connection.recv()
        except (EOFError, OSError):
            result = {"error": "the process died"}
        if "error" in result:
            self.close()
        return result

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None

    def _start(self, fallback: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._device), daemon=True)
        self._fallback = fallback
        # The package reads this while it is imported, so the process has to inherit it.
        before, os.environ[_BACKEND] = os.environ.get(_BACKEND, ""), "reference" if fallback else ""
        try:
            self._process.start()
        finally:
            os.environ[_BACKEND] = before
        theirs.close()
