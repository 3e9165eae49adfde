"""Processes that never outlive the one that started them."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

# Its input ends when this process does, however that happens. Being outside, it also stops code that is stuck.
WATCHDOG = 'read -r line; kill -s KILL -- "-$0"'


@contextmanager
def python_process(
    arguments: Sequence[str], environment: Mapping[str, str], grace: float = 0, **options: Any
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run `python -m` with this process's import path. It has `grace` seconds to stop; then its whole group is killed.

    Ctrl-C does not reach it, so that its owner can still use it while winding up.
    """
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


def crash_message(status: int) -> str:
    return f"Its process crashed: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}."
