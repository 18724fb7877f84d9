"""Starting the sandbox's guest under bubblewrap. Another engine would offer the same `launch`."""

import json
import os
import platform
import shutil
import socket
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import IO

from agent_r1.errors import SandboxError
from agent_r1.processes.child import Child
from agent_r1.processes.sandbox import guest
from agent_r1.processes.sandbox.syscalls import ARCHITECTURES, seccomp_filter
from agent_r1.processes.supervisor import FIRST_PASSED, start

PARTS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "pyvenv.cfg")
"""What is shown of the system and of a Python installation. Projects may lie beside these, as in /usr/src."""
OF_THE_SYSTEM = ("/usr/share", "/etc/alternatives", "/etc/ld.so.cache")
SEARCH_PATH = f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin"
NOBODY = 65534
WRITTEN = {
    "/etc/hosts": b"127.0.0.1 localhost sandbox\n",
    "/etc/passwd": f"sandbox:x:{guest.USER}:{guest.USER}::{guest.FOLDER}:/bin/sh\n".encode(),
}
INSTALL = (
    "Install version 0.7 or later, with `sudo apt-get install bubblewrap` or `conda install -c conda-forge bubblewrap`."
)
ALLOW_NAMESPACES = (
    "It needs user namespaces. Allow them with `sudo sysctl user.max_user_namespaces=15000`, and on Ubuntu 24.04 with "
    "`sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`. Start a Docker container with `--security-opt "
    "seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined`."
)


def launch(channel: socket.socket, errors: IO[bytes], disk_bytes: int, read_only: Sequence[str]) -> Child:
    """Start the guest, with `channel` as its standard input. If it cannot start, `errors` says why."""
    with ExitStack() as stack:
        passed: list[int] = []

        def number(descriptor: int) -> str:
            passed.append(descriptor)
            return str(FIRST_PASSED + len(passed) - 1)

        def holding(data: bytes) -> str:
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            file.write(data)
            file.seek(0)
            return number(file.fileno())

        command = [_program(), "--unshare-all", "--unshare-user", "--as-pid-1", "--new-session", "--die-with-parent"]
        command += ["--hostname", "sandbox", "--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
        command += ["--seccomp", holding(seccomp_filter(platform.machine()))]
        for folder in guest.WRITABLE:
            command += ["--perms", "0777", "--size", str(disk_bytes), "--tmpfs", folder]
        command += _mounts([*visible_paths(), *read_only])
        for name, data in {**WRITTEN, "/guest.py": Path(guest.__file__).read_bytes()}.items():
            command += ["--perms", "0444", "--file", holding(data), name]
        command += ["--remount-ro", "/dev", "--remount-ro", "/"]
        ours, theirs = map(stack.enter_context, socket.socketpair())
        if is_root := _may_become_nobody():
            command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
            command += ["--info-fd", number(theirs.fileno()), "--userns-block-fd", number(theirs.fileno())]
        else:
            command += ["--uid", str(guest.USER), "--gid", str(guest.USER)]
        command += [sys.executable, "-I", "-S", "/guest.py"]
        child = start(command, env=_variables(), cwd="/", stdin=channel, stdout=None, stderr=errors, pass_fds=passed)
        theirs.close()
        if is_root:
            _map_to_nobody(ours)
        return child


def advice(complaint: str) -> str:
    """What to do about the message with which bubblewrap ended."""
    return INSTALL if "Unknown option" in complaint else ALLOW_NAMESPACES if "bwrap:" in complaint else ""


@cache
def visible_paths() -> list[str]:
    """The paths of this machine that code in a sandbox can read."""
    installed = Path(sys.executable).resolve().parent.parent
    aliases = [link.parent.parent for link in _links() if link.parent.parent.resolve() == installed]
    prefixes = ["/", "/usr", "/usr/local", sys.base_prefix, sys.prefix, *map(str, [installed, *aliases])]
    paths = [*(os.path.join(prefix, part) for prefix in prefixes for part in PARTS), *OF_THE_SYSTEM]
    return list(filter(os.path.exists, dict.fromkeys(paths)))


def _links() -> list[Path]:
    """The symbolic links that lead to the interpreter."""
    links, path = [], Path(sys.executable)
    while path.is_symlink():
        links.append(path)
        path = Path(os.path.normpath(path.parent / path.readlink()))
    return [*links, path]


def _mounts(paths: Sequence[str]) -> list[str]:
    arguments = ["--perms", "0755", "--dir", "/etc"]
    shown: list[Path] = []
    made = {Path(each) for each in ("/", "/etc", *guest.WRITABLE)}
    for path in [*sorted(map(Path, paths)), *_links()]:
        if any(path.is_relative_to(each) for each in shown):
            continue
        # bubblewrap would make these for their owner alone.
        for parent in (each for each in reversed(path.parents) if each not in made):
            arguments += ["--perms", "0755", "--dir", str(parent)]
            made.add(parent)
        is_link = str(path) not in paths and path.is_symlink()
        arguments += ["--symlink", os.readlink(path), str(path)] if is_link else ["--ro-bind", str(path), str(path)]
        shown.append(path)
    return arguments


def _variables() -> dict[str, str]:
    libraries = [each for each in os.environ.get("LD_LIBRARY_PATH", "").split(":") if each in visible_paths()]
    return {
        "PATH": SEARCH_PATH,
        "HOME": "/tmp",
        "LANG": "C.UTF-8",
        # The order of a set of strings would differ from run to run, and with it observations and rewards.
        "PYTHONHASHSEED": "0",
        # Bytecode would hide an edit that keeps a file's size and second.
        "PYTHONDONTWRITEBYTECODE": "1",
        # What code has printed is shown even if a limit then ends it.
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
    } | ({"LD_LIBRARY_PATH": ":".join(libraries)} if libraries else {})


def _program() -> str:
    if sys.platform != "linux" or platform.machine() not in ARCHITECTURES:
        raise SandboxError("The sandbox needs Linux on x86-64 or Arm64. Use a virtual machine, or WSL 2 on Windows.")
    # scripts/bubblewrap.sh installs into the first of these.
    places = [os.path.join(sys.prefix, "bubblewrap/bin"), os.path.join(sys.prefix, "bin"), *os.get_exec_path()]
    if found := shutil.which("bwrap", path=os.pathsep.join(places)):
        return found
    raise SandboxError(f"A model's code runs only in the sandbox, which needs bubblewrap (bwrap). {INSTALL}")


def _may_become_nobody() -> bool:
    """Whether we are root. The kernel would not limit root's processes, and would let it change devices."""
    ranges = [map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return os.geteuid() == 0 and any(first <= NOBODY < first + count for first, _, count in ranges)


def _map_to_nobody(connection: socket.socket) -> None:
    """Map the guest's user to nobody, while bubblewrap waits. It needs root itself, to reach what it mounts."""
    said = b""
    while b"}" not in said:
        if not (more := connection.recv(4096)):
            return
        said += more
    # Without the maps bubblewrap ends, and says why.
    with suppress(OSError):
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{json.loads(said)['child-pid']}/{name}").write_text(f"0 0 1\n{guest.USER} {NOBODY} 1\n")
        connection.sendall(b"\n")
