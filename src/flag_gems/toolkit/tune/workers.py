"""Calls functions in other Python processes.

`multiprocessing` will not do. A forked child cannot use a driver that its parent has started, and a spawned
one imports the main script, which a user's training script need not guard against.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


def usual_jobs() -> int:
    return max(1, min(len(os.sched_getaffinity(0)) - 1, 16))


class Workers:
    """A worker starts when it is first needed, and again after it has crashed."""

    def __init__(self, jobs: int) -> None:
        self._threads = ThreadPoolExecutor(jobs)
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._lock, self._closed = threading.Lock(), False

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """The future raises if the function did, or if its process died."""
        return self._threads.submit(self._call, function, args)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._processes.values():
                process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes.values():
            process.communicate()

    def _call(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        process: Any = self._process()
        process.stdin.write(pickle.dumps((function, args)))
        process.stdin.flush()
        result, error = pickle.load(process.stdout)
        if error:
            raise RuntimeError(error)
        return result

    def _process(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._closed:
                raise RuntimeError("the workers are closed")
            process = self._processes.get(threading.get_ident())
            if process is None or process.poll() is not None:
                process = self._processes[threading.get_ident()] = subprocess.Popen(
                    [sys.executable, "-m", __name__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
                    start_new_session=True,  # Ctrl-C is the parent's to handle.
                )
            return process


def _serve() -> None:
    os.nice(10)  # The parent is timing launches.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Compilers print.
    while True:
        function, args = pickle.load(sys.stdin.buffer)
        try:
            answer: tuple[Any, str | None] = function(*args), None
        except Exception as error:
            answer = None, f"{type(error).__name__}: {error}"
        answers.write(pickle.dumps(answer))
        answers.flush()


if __name__ == "__main__":
    _serve()
