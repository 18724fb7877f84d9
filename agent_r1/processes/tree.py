"""A process and its descendants: keeping them together, measuring them and killing them."""

import ctypes
import os
import signal
import sys
from contextlib import suppress

import psutil

IS_LINUX = sys.platform == "linux"
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl if IS_LINUX else lambda *arguments: -1


def become_subreaper() -> bool:
    """Make this process inherit its orphaned descendants, also after an exec. Returns False except on Linux."""
    return _prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)) == 0


def die_with_parent() -> None:
    _prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def own_children() -> set[int]:
    try:
        # psutil reads the status of every process on the machine.
        with open(f"/proc/self/task/{os.getpid()}/children") as file:
            return set(map(int, file.read().split()))
    except OSError:
        return {child.pid for child in psutil.Process().children()}


def has_zombies() -> bool:
    """Whether this process has unreaped children. A subreaper gathers them from orphans that it knows nothing of."""
    with suppress(ChildProcessError):
        return IS_LINUX and os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    return False


def kill_tree(leader: int, is_subreaper: bool) -> None:
    """Kill a process, its group and its descendants.

    A subreaper need not look for those that have left the group: it inherits them, and kills them in turn.
    """
    descendants = []
    if not is_subreaper:
        with suppress(psutil.Error):
            descendants = psutil.Process(leader).children(recursive=True)
    kill_group(leader)
    with suppress(OSError):
        os.kill(leader, signal.SIGKILL)
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()


def kill_group(leader: int) -> None:
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def memory_by_child(parent: int) -> dict[int, int]:
    """The memory of each child in bytes: its RSS, plus the USS of its descendants."""
    roots: dict[int, int] = {}
    sizes: dict[int, int] = {}
    with suppress(psutil.Error):
        for process in psutil.Process(parent).children(recursive=True):
            with suppress(psutil.Error):
                root = roots[process.pid] = roots.get(process.ppid(), process.pid)
                size = process.memory_info().rss if root == process.pid else process.memory_full_info().uss
                sizes[root] = sizes.get(root, 0) + size
    return sizes
