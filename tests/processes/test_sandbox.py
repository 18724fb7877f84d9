"""The sandbox's walls and limits. Every probe is bounded, and aims only at what its test has set up."""

import os
import signal
import socket
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from agent_r1 import AgentR1Error, Sandbox
from agent_r1.errors import ConfigError, SandboxError
from agent_r1.processes.sandbox import bubblewrap
from tests.helpers.processes import is_running, wait_for
from tests.helpers.support import ROOT

pytestmark = pytest.mark.usefixtures("has_sandbox")


@pytest.fixture(params=["as we are", "as an ordinary user"])
def make(request, monkeypatch):
    """Root's sandboxes are set up in another way than anyone else's, which root can take too."""
    if request.param != "as we are":
        if os.geteuid():
            pytest.skip("we are one")
        monkeypatch.setattr(bubblewrap, "_may_become_nobody", lambda: False)
    return Sandbox


@pytest.fixture
def box(make):
    with make({"data/a.txt": "é", "b.bin": b"\0\xff"}) as sandbox:
        yield sandbox


def test_the_folder_starts_with_its_files_and_lasts_across_calls(box):
    assert box.shell("find . -type f | sort").stdout == "./b.bin\n./data/a.txt\n"
    assert box.python("open('c', 'w').write(open('data/a.txt').read() * 2); x = 1").observation() == "(no output)"
    assert "NameError" in box.python("print(x)").stderr
    box.write({"d": "new"})
    assert box.files() == {"b.bin": b"\0\xff", "data/a.txt": "é".encode(), "c": "éé".encode(), "d": b"new"}
    result = box.run(["sh", "-c", 'wc -c; echo "$A" >&2; exit 3'], "x" * 300_000, {"A": "b"})
    assert (result.status, result.limit, result.observation()) == (3, None, "300000\nb\nExit status 3.")
    assert box.run(["no-such-program"]).status == 127
    assert box.python("import numpy; print(numpy.ones(3).sum(), '\udc80')").stdout == "3.0 ?\n"


def test_code_sees_no_file_of_ours_and_no_other_episode(box, make, tmp_path):
    (tmp_path / "tasks.jsonl").write_text("answer")
    hidden = [tmp_path / "tasks.jsonl", tmp_path, ROOT / "README.md", ROOT / "agent_r1", "/etc/shadow", "/sys", "/run"]
    assert box.python(f"import os; print([p for p in {list(map(str, hidden))} if os.path.exists(p)])").stdout == "[]\n"
    box.shell("echo 1 > /tmp/mine; echo 1 > /dev/shm/mine")
    with make() as other:
        assert other.shell("ls -A . /dev/shm | grep -v :; ls /tmp/mine").stdout.strip() == ""


def test_a_home_folder_that_holds_the_interpreter_shows_nothing_else(box):
    home = os.path.expanduser("~")
    leading = {os.path.relpath(path, home).split("/")[0] for path in bubblewrap.visible_paths()}
    assert set(box.shell(f"ls -A {home}").stdout.split()) <= leading


def test_the_system_is_read_only(box):
    folders = ["/", "/etc", "/usr/lib", "/dev", f"{sys.prefix}/lib", f"{sys.base_prefix}/lib"]
    probe = f"import os; print([bool(os.statvfs(p).f_flag & os.ST_RDONLY) for p in {folders}])"
    assert box.python(probe).stdout == f"{[True] * len(folders)}\n"
    assert box.shell("grep CapEff /proc/self/status").stdout.split() == ["CapEff:", "0" * 16]


def test_code_sees_no_process_and_no_variable_of_ours(make, monkeypatch):
    monkeypatch.setenv("MY_KEY", "hush")
    with make() as box:
        assert "hush" not in box.shell("env; cat /proc/*/environ /proc/*/cmdline").observation(10**5)
        probe = "import os; print([int(p) for p in os.listdir('/proc') if p.isdigit()] == [1, os.getpid()])"
        assert box.python(probe).stdout == "True\n"


def test_code_reaches_no_server_of_ours(box):
    name = f"\0{uuid.uuid4()}"
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.create_server(name, family=socket.AF_UNIX):
        for family, address in (("AF_INET", tcp.getsockname()), ("AF_UNIX", name)):
            result = box.python(f"import socket; socket.socket(socket.{family}).connect({address!r})")
            assert "ConnectionRefusedError" in result.stderr
    assert box.python("import socket; print([name for _, name in socket.if_nameindex()])").stdout == "['lo']\n"


@pytest.mark.parametrize(
    "probe",
    [
        "socket.socket(socket.AF_VSOCK)",
        "os.memfd_create('x')",
        "resource.prlimit(1, resource.RLIMIT_NOFILE, (0, 0))",
        "open('/proc/1/mem', 'r+b')",
        "os.listdir('/proc/1/fd'); os.open('/proc/1/fd/0', 0)",
        "subprocess.run(['unshare', '--user', 'true'], check=True)",
    ],
)
def test_what_namespaces_do_not_confine_is_refused(box, probe):
    result = box.python(f"import os, resource, socket, subprocess; print('ready'); {probe}")
    assert result.stdout == "ready\n" and ("Errno" in result.stderr or "CalledProcessError" in result.stderr)


def test_code_cannot_break_its_sandbox(box):
    box.shell("for s in KILL STOP INT TERM; do kill -$s 1; done; rm -rf ./*; mkfifo d; ln -s /etc/hosts e; chmod 0 .")
    assert box.files() == {}
    box.write({"d": "1", "e": "2"})
    assert box.shell("cat d e").stdout == "12"


HOGS = "import os, time\nfor _ in range(4):\n if not os.fork(): x = b'x' * 40 * 2**20; break\ntime.sleep(20)"
FORKS = "import os, time\nfor _ in range(40): os.fork() or time.sleep(20) or os._exit(0)"
THREADS = "import threading, time\nfor _ in range(40): threading.Thread(target=time.sleep, args=[20]).start()"


@pytest.mark.parametrize(
    ("limits", "code", "said"),
    [
        ({"seconds": 0.5}, "for _ in range(10**9): pass", "time limit of 0.5 s"),
        ({"seconds": 0.5}, "import os, time; os.close(1); os.close(2); time.sleep(20)", "time limit"),
        ({"memory_mb": 100}, "x = b'x' * 300 * 2**20", "memory limit of 100 MB"),
        ({"memory_mb": 100}, HOGS, "memory limit"),
        ({"processes": 8}, FORKS, "limit of 8 processes"),
        ({"processes": 8}, THREADS, "limit of 8 processes"),
        ({"disk_mb": 2}, "open('x', 'w').write('x' * 2**23)", "disk limit of 2 MB"),
        ({"disk_mb": 2}, "for p in 'x', '/tmp/x', '/dev/shm/x': open(p, 'w').write('x' * 2**20)", "disk limit"),
        ({}, "for n in range(21_000): open(str(n), 'w')", "in 20000 files"),
        ({"output_mb": 0.1}, "for _ in range(10**6): print('x' * 99)", "output limit of 0.1 MB"),
    ],
)
def test_code_that_passes_a_limit_is_told_which_and_the_sandbox_goes_on(limits, code, said):
    with Sandbox(**limits) as box:
        result = box.python(f"print('before')\n{code}")
        assert result.limit and result.observation().startswith("before") and said in result.observation()
        assert len(result.observation()) < 2200 and len(result.stdout) < 2**20
        assert box.shell("rm -f x; echo fine").observation() == "fine"


def test_time_in_line_for_a_core_is_not_charged():
    """A busy machine must not turn right code into wrong."""
    core = min(os.sched_getaffinity(0))
    code = f"import os, time; os.sched_setaffinity(0, [{core}])\nwhile time.process_time() < 0.3: pass"

    def run(_):
        with Sandbox(seconds=1.5) as box:
            return box.python(code).problem

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, range(8))) == [""] * 8


def sleepers(mark):
    return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", mark]]


def test_no_process_outlives_its_call_or_a_close_or_its_owner():
    mark = f"30.{uuid.uuid4().int % 10**9}"
    with Sandbox() as box:
        assert box.shell(f"setsid sleep {mark} & sleep 0.1; echo left").stdout == "left\n" and not sleepers(mark)
        closer = threading.Thread(target=lambda: (wait_for(lambda: sleepers(mark)), box.close()))
        closer.start()
        with pytest.raises(AgentR1Error):
            box.shell(f"sleep {mark}")
        closer.join()
    assert not sleepers(mark)
    program = f"from agent_r1 import Sandbox; Sandbox(seconds=40).shell('sleep {mark}')"
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT) as owner:
        wait_for(lambda: sleepers(mark))
        descendants = psutil.Process(owner.pid).children(recursive=True)
        owner.send_signal(signal.SIGKILL)
    wait_for(lambda: not any(map(is_running, descendants)))


@pytest.mark.parametrize(
    ("complaint", "advice"),
    [("setting up uid map: Permission denied", "user namespaces"), ("Unknown option --size", "version 0.7")],
)
def test_a_sandbox_that_cannot_start_raises_and_runs_nothing(complaint, advice, tmp_path, monkeypatch):
    (fake := tmp_path / "bwrap").write_text(f"#!/bin/sh\necho 'bwrap: {complaint}' >&2; exit 1")
    fake.chmod(0o755)
    monkeypatch.setattr(bubblewrap, "_program", lambda: str(fake))
    with pytest.raises(SandboxError, match=f"(?s){complaint}.*{advice}"):
        Sandbox().shell(f"touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()


def test_bad_settings_are_named():
    with pytest.raises(ConfigError, match="memory:.*memory_mb"):
        Sandbox(memory=5)
    with pytest.raises(ConfigError, match="seconds"):
        Sandbox(seconds=0)
    with pytest.raises(ValueError, match="within the sandbox's folder"):
        Sandbox({"../x": ""})
    with pytest.raises(SandboxError, match="disk_mb"):
        Sandbox({"x": bytes(2**21)}, disk_mb=1).shell("true")
