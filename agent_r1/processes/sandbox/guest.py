"""Process 1 of a sandbox, which runs commands within their limits. It uses only the standard library.

The kernel drops the signals that a namespace's processes send to its first one, so they cannot stop it.
"""

import ctypes
import json
import os
import resource
import select
import signal
import socket
import stat
import sys
import time
from binascii import a2b_base64, b2a_base64

FOLDER = "/episode"
WRITABLE = (FOLDER, "/tmp", "/dev/shm")
USER = 1000
MAX_FILES = 20_000
MAX_OPEN_FILES = 256
WALL_FACTOR = 30
"""How many times its time limit a command may last on a machine that is too busy to run it."""
TICK_SECONDS = 0.02
PR_SET_DUMPABLE = 4
Json = dict  # type: ignore[type-arg]  # Importing typing would slow every start.


def send(channel: socket.socket, message: Json, descriptors: "list[int] | None" = None) -> None:
    data = json.dumps(message).encode()
    socket.send_fds(channel, [len(data).to_bytes(8)], descriptors or [])
    channel.sendall(data)


def receive(channel: socket.socket, most: int = sys.maxsize) -> "tuple[Json, list[int]]":
    head, descriptors, _, _ = socket.recv_fds(channel, 8, 4)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if len(head) < 8 or (size := int.from_bytes(head)) > most:
        raise EOFError
    data = bytearray()
    while len(data) < size:
        if not (more := channel.recv(min(size - len(data), 2**20))):
            raise EOFError
        data += more
    return json.loads(data), descriptors


def write(request: Json) -> Json:
    for name, content in request["files"].items():
        path = os.path.join(FOLDER, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # Not through what code has left there, such as a named pipe.
        if os.path.lexists(path):
            os.unlink(path)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o755), "wb") as file:
            file.write(a2b_base64(content))
    return {}


def read(request: Json) -> Json:
    files, room = {}, request["most"]
    for folder, _, names in os.walk(FOLDER):
        for path in (os.path.join(folder, name) for name in names):
            if os.access(path, os.R_OK) and stat.S_ISREG((found := os.lstat(path)).st_mode):
                # Holes and hard links take no room on the disk.
                if (room := room - found.st_size) < 0:
                    raise OSError("The folder's files are larger than its disk limit")
                with open(path, "rb") as file:
                    files[os.path.relpath(path, FOLDER)] = b2a_base64(file.read()).decode()
    return {"files": files}


class Meter:
    """Measures what a command uses. Its time counts while it computes or sleeps, not while it waits for a core."""

    def __init__(self, limits: Json) -> None:
        self._limits = limits
        self._started = self._last = time.monotonic()
        self._cpu, self._seconds, self._disk = sum(os.times()[2:4]), 0.0, _disk_use()

    def passed(self) -> "str | None":
        cpu, threads, memory, is_runnable = sum(os.times()[2:4]), 0, 0, False
        for pid in (name for name in os.listdir("/proc") if name.isdigit() and name != "1"):
            try:
                with open(f"/proc/{pid}/stat", "rb") as first, open(f"/proc/{pid}/status", "rb") as second:
                    fields, lines = first.read().rpartition(b")")[2].split(), second.read().split(b"\n")
            except OSError:
                continue
            is_runnable |= fields[0] in (b"R", b"D")
            cpu += sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
            threads += int(fields[17])
            memory += sum(1024 * int(line.split()[1]) for line in lines if line.startswith((b"RssAnon", b"RssShmem")))
        now = time.monotonic()
        self._seconds += max(cpu - self._cpu, 0 if is_runnable else now - self._last)
        self._cpu, self._last = max(cpu, self._cpu), now
        passed = {
            "processes": threads > self._limits["processes"],
            "memory": memory > self._limits["memory"],
            "disk": self.has_filled_disk(),
            "time": max(self._seconds, (now - self._started) / WALL_FACTOR) > self._limits["time"],
        }
        return next((name for name, is_passed in passed.items() if is_passed), None)

    def has_filled_disk(self) -> bool:
        """A command that adds nothing to a full disk may go on, and so make room."""
        pairs = zip(_disk_use(), self._disk, (self._limits["disk"], MAX_FILES), strict=True)
        return any(now > before and now >= most for now, before, most in pairs)


def _disk_use() -> "tuple[int, int]":
    disks = [os.statvfs(folder) for folder in WRITABLE]
    size = sum((disk.f_blocks - disk.f_bfree) * disk.f_frsize for disk in disks)
    return size, sum(disk.f_files - disk.f_ffree for disk in disks)


def _become(request: Json, descriptors: "list[int]") -> None:
    limits = request["limits"]
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.set_inheritable(number, True)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.chdir(FOLDER)
    os.nice(5)
    caps = {resource.RLIMIT_DATA: limits["memory"], resource.RLIMIT_NOFILE: MAX_OPEN_FILES, resource.RLIMIT_CORE: 0}
    # Before Linux 5.14 this would count the user's processes outside too. One over the limit lets the meter see it.
    if [int(part) for part in os.uname().release.partition("-")[0].split(".")[:2]] >= [5, 14]:
        caps[resource.RLIMIT_NPROC] = limits["processes"] + 2
    for kind, cap in caps.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (cap if hard == resource.RLIM_INFINITY else min(cap, hard),) * 2)
    os.execvpe(request["command"][0], request["command"], {**os.environ, **request["env"]})


def run(request: Json, passed: "list[int]") -> Json:
    meter, given = Meter(request["limits"]), memoryview(a2b_base64(request["stdin"]))
    (stdin, feed), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
    if not (pid := os.fork()):
        try:
            _become(request, [stdin, stdout, stderr, *passed])
        except (OSError, ValueError) as error:
            os.write(2, f"{request['command'][0]}: {error}\n".encode(errors="replace"))
        finally:
            os._exit(127)
    for descriptor in (stdin, stdout, stderr, *passed):
        os.close(descriptor)
    os.set_blocking(feed, False)
    outputs, reading, writing = {out: bytearray(), err: bytearray()}, [out, err], [feed]
    status, limit, most, due = None, None, request["limits"]["output"], time.monotonic() + TICK_SECONDS
    while reading or status is None:
        # A command that has closed its outputs is about to end.
        readable, writable, _ = select.select(reading, writing, [], TICK_SECONDS if reading else TICK_SECONDS / 20)
        for descriptor in readable:
            outputs[descriptor] += (more := os.read(descriptor, 2**16))
            if not more:
                reading.remove(descriptor)
        if writable and not (given := _fed(feed, given)):
            os.close(writing.pop())
        if sum(map(len, outputs.values())) > most:
            limit = limit or "output"
        if status is None:
            status = _reap(pid, os.WNOHANG)
            if time.monotonic() > due:
                limit, due = limit or meter.passed(), time.monotonic() + TICK_SECONDS
            if limit or status is not None:
                killed = _kill_all(pid)
                status = killed if status is None else status
    for descriptor in (*outputs, *writing):
        os.close(descriptor)
    texts = [outputs[each][:most].decode(errors="replace") for each in (out, err)]
    limit = limit or ("disk" if meter.has_filled_disk() else None)
    return {"stdout": texts[0], "stderr": texts[1], "status": status, "limit": limit}


def _fed(pipe: int, data: memoryview) -> memoryview:
    """Write what the pipe takes, and return the rest."""
    try:
        return data[os.write(pipe, data[: 2**16]) :]
    except BlockingIOError:
        return data
    except BrokenPipeError:
        return data[:0]


def _reap(pid: int, options: int) -> "int | None":
    """Collect the processes that have ended, and return the status of `pid` if it is among them."""
    status = None
    try:
        while (found := os.waitpid(-1, options))[0]:
            status = os.waitstatus_to_exitcode(found[1]) if found[0] == pid and status is None else status
    except ChildProcessError:
        pass
    return status


def _kill_all(pid: int) -> "int | None":
    try:
        os.kill(-1, signal.SIGKILL)
    except ProcessLookupError:
        return None
    return _reap(pid, 0)


def _answer(request: Json, passed: "list[int]") -> "tuple[Json, list[int]]":
    if os.stat(FOLDER).st_uid == USER:
        os.chmod(FOLDER, 0o755)
    if request["do"] == "run":
        return run(request, passed), []
    if request["do"] == "listen":
        return {}, [socket.create_server(("127.0.0.1", 0)).detach()]
    try:
        return (write if request["do"] == "write" else read)(request), []
    except (OSError, RecursionError) as error:
        return {"error": str(error)}, []


def main() -> None:
    assert os.getpid() == 1, "Outside a sandbox, this program would kill all of the user's processes."
    with open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")
    if os.getuid() != USER:
        os.setgroups([])
        os.setresgid(USER, USER, USER)
        os.setresuid(USER, USER, USER)
    # Closes this process's memory and descriptors to the commands, which run as the same user.
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, ctypes.c_ulong(0))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.closerange(3, MAX_OPEN_FILES)
    channel = socket.socket(fileno=0)
    send(channel, {})
    while True:
        answer, descriptors = _answer(*receive(channel))
        send(channel, answer, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    main()
