"""The threads that help an engine's caller. No work depends on their coming."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


class Helpers:
    def __init__(self, count: int) -> None:
        self._count, self._lock = count, threading.Lock()
        self._pools: dict[int, ThreadPoolExecutor] = {}
        """Each process has its own: a fork has its parent's pool, but none of its threads."""

    def ask(self, tasks: Iterable[Callable[[], T]]) -> list[Future[T]]:
        """Start the tasks, or as many as can be: Python starts none once its main thread ends."""
        asked = []
        with self._lock, suppress(RuntimeError):
            for task in tasks:
                if (process := os.getpid()) not in self._pools:
                    self._pools[process] = ThreadPoolExecutor(self._count, "bitmill-cpu")
                asked.append(self._pools[process].submit(task))
        return asked

    def close(self) -> None:
        with self._lock:
            pool = self._pools.pop(os.getpid(), None)
        if pool:
            pool.shutdown()
