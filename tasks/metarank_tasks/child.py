"""A supervised child process, where a job that crashes, hangs or outgrows its memory costs nothing else.

A job, which is any function that can be pickled, goes down a pipe. Log records come back, then its value and its error.
"""

import faulthandler
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from logging.handlers import QueueHandler
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from metarank_core.errors import InputError, cause_of
from metarank_core.features.memory import own_process
from metarank_core.jobs.inbox.attempts import RetryableError

if TYPE_CHECKING:
    from metarank_core.jobs.refresh.work import Work, WorkReport
    from metarank_core.jobs.refresh.worker import Worker

GIGABYTE = 10**9
CHECK_SECONDS = 0.1
# A job that nobody waits for any more may still finish within this time.
ABANDONED_SECONDS = 30
# Its input ends when this process does, however that happens. Being outside, it also stops code that is stuck.
WATCHDOG = 'read -r line; kill -s KILL -- "-$0"'

logger = logging.getLogger("metarank")


class Limits(NamedTuple):
    seconds: float
    memory: float


class ChildDied(RetryableError):
    """It crashed, or outgrew its memory."""


class JobAbandoned(RetryableError):
    pass


class Child:
    """The process starts with the first job and is kept for the next, unless a job goes wrong."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._started: tuple[subprocess.Popen[bytes], Connection] | None = None

    def run[Value](
        self,
        job: Callable[[], Value],
        limits: Limits,
        is_wanted: Callable[[], bool] = lambda: True,
        log: Callable[[int, str], None] = logger.log,
        scratch: str | None = None,
    ) -> Value:
        """What `job()` returns. Its `InputError` is raised again here, and any other failure as a `RetryableError`."""
        while True:
            is_new = self._started is None
            try:
                self._started = self._started or self._start(scratch)
                value, error = _supervise(*self._started, job, limits, is_wanted, log)
            except BaseException as failure:
                self.close()
                # What earlier jobs left in memory may be to blame, so only a new process's death counts.
                if is_new or not isinstance(failure, ChildDied):
                    raise
            else:
                if error:
                    raise error
                return value

    def close(self) -> None:
        self._started = None
        self._stack.close()

    def _start(self, scratch: str | None) -> tuple[subprocess.Popen[bytes], Connection]:
        # Its temporary files go with this folder, even if it is killed.
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="metarank-job-", dir=scratch))
        environment = os.environ | {"TMPDIR": folder}
        # Dask sets this for its own workers. It makes every large tensor fault its pages in again.
        environment.pop("MALLOC_TRIM_THRESHOLD_", None)
        ours, theirs = Pipe()
        self._stack.enter_context(ours)
        with theirs:
            process = python_process([__name__, str(theirs.fileno())], environment, pass_fds=[theirs.fileno()])
            return self._stack.enter_context(process), ours


def _supervise(
    process: subprocess.Popen[bytes],
    connection: Connection,
    job: Callable[[], object],
    limits: Limits,
    is_wanted: Callable[[], bool],
    log: Callable[[int, str], None],
) -> tuple[Any, Exception | None]:
    began = last_wanted = time.monotonic()
    with suppress(EOFError, OSError, psutil.NoSuchProcess):
        connection.send(job)
        while True:
            if connection.poll(CHECK_SECONDS):
                if not isinstance(message := connection.recv(), logging.LogRecord):
                    return message
                log(message.levelno, message.getMessage())
            now = time.monotonic()
            last_wanted = now if is_wanted() else last_wanted
            if now - last_wanted > ABANDONED_SECONDS:
                raise JobAbandoned("Its run was stopped.")
            if now - began > limits.seconds:
                raise RetryableError(f"It did not finish within {limits.seconds:g} seconds (`pair_seconds`).")
            memory = psutil.Process(process.pid).memory_info()
            # Pages of mapped files, such as pictures that were spilled to disk, are the kernel's to take back.
            if memory.rss - getattr(memory, "shared", 0) > limits.memory:
                raise ChildDied(f"It needed over {limits.memory / GIGABYTE:.1f} GB of memory (`pair_gigabytes`).")
    status = process.wait()
    if status == -signal.SIGKILL:
        raise ChildDied("Its process was killed, as happens when a machine runs out of memory.")
    raise ChildDied(f"Its process crashed: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}.")


def check_platform() -> None:
    if sys.platform == "win32":
        raise InputError("Prefect and Dask are run only on Linux and macOS. On Windows, use this command within WSL.")


@contextmanager
def python_process(
    arguments: Sequence[str], environment: Mapping[str, str], grace: float = 0, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `python -m` with this process's import path. It has `grace` seconds to stop; then its whole group is killed.

    It never outlives this process. Ctrl-C does not reach it, so that its owner can still use it while winding up.
    """
    check_platform()
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", *arguments],
        env={**environment, "PYTHONPATH": path},
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        **options,
    )
    watchdog = subprocess.Popen(
        ["/bin/sh", "-c", WATCHDOG, str(process.pid)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with watchdog, suppress(subprocess.TimeoutExpired):
            try:
                process.terminate()
                process.wait(grace)
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                watchdog.kill()
                process.wait()


# The rest runs in the child.


def do_unit(work: Work) -> WorkReport:
    return _worker().do(work)


def gpu_fault() -> str | None:
    from metarank_core.features.device import device_problems, working_device

    return " ".join(device_problems() or ["torch finds no GPU."]) if working_device().type == "cpu" else None


@cache
def _worker() -> Worker:
    from metarank_core.jobs.refresh.worker import Worker

    return Worker()


def _serve(connection: Connection) -> None:
    # If the machine runs out of memory first, Linux should kill this process and not its supervisor.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    faulthandler.enable()
    own_process()
    queue: Any = SimpleNamespace(put_nowait=connection.send)
    logger.addHandler(QueueHandler(queue))
    with suppress(EOFError):
        while True:
            connection.send(_outcome(connection.recv()))


def _outcome(job: Callable[[], object]) -> tuple[object, Exception | None]:
    try:
        return job(), None
    except Exception as error:
        # A file's name need not be valid Unicode, but a state's message must be.
        cause = cause_of(error).encode(errors="backslashreplace").decode()
        if isinstance(error, InputError):
            return None, InputError(cause)
        if isinstance(error, RetryableError):
            return None, error
        logger.exception(cause)
        return None, RetryableError(cause)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
