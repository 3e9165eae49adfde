"""The threads that run networks. They last, since cuDNN keeps its plans for each thread."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

_pools: dict[int, ThreadPoolExecutor] = {}
_lock = threading.Lock()


def network_threads(device: torch.device) -> ThreadPoolExecutor:
    """One for a GPU, and one for each core of a CPU: cores that each run their own batch never wait for another."""
    with _lock:
        cores = torch.get_num_threads()
        count = cores if device.type == "cpu" else 1
        if count not in _pools:
            _pools[count] = _started(count)
            # torch gives every new thread the number that was set last, on any thread.
            torch.set_num_threads(cores)
        return _pools[count]


def _started(count: int) -> ThreadPoolExecutor:
    all_started = threading.Barrier(count)

    def start(_number: int) -> None:
        # The first question fixes a thread's number, which would otherwise be overwritten later.
        torch.get_num_threads()
        torch.set_num_threads(1)
        all_started.wait()

    pool = ThreadPoolExecutor(count, "network")
    list(pool.map(start, range(count)))
    return pool


# A forked process has the pools, but not their threads.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)
