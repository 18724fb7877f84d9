"""The one owner of child processes."""

import ast
import os
import signal
import sys
import tempfile

import psutil
import pytest

from agent_r1.processes.supervisor import start, supervised
from tests.helpers.processes import is_running, started, wait_for
from tests.helpers.support import ROOT

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to a subreaper")
# A child, one in a session of its own, and one that is also an orphan and ignores SIGTERM.
FAMILY = """
sleep 600 & echo $! >> pids
setsid sleep 600 & echo $! >> pids
(trap '' TERM; setsid sleep 600 & echo $! >> pids)
echo $$ >> pids
while [ ! -e leave ]; do sleep 0.05; done
exit 7
"""
MODULES = ("subprocess", "multiprocessing", "pty", "pexpect", "webbrowser")
ONLY_CONNECTIONS = ("multiprocessing.Pipe", "multiprocessing.connection.Connection")
CALLS = (
    *("fork", "forkpty", "kill", "killpg", "system", "popen", "setsid", "setpgid", "execv", "execvp", "execve"),
    *("execvpe", "execl", "execlp", "posix_spawn", "posix_spawnp", "spawnv", "spawnl", "startfile"),
)
ANYONES = ("Popen", "ProcessPoolExecutor", "create_subprocess_exec", "create_subprocess_shell", "subprocess_exec")
ANYONES += ("subprocess_shell", "terminate", "send_signal", "pidfd_send_signal")


def family_in(folder):
    wait_for(lambda: (folder / "pids").exists() and len((folder / "pids").read_text().split()) == 4)
    return [psutil.Process(int(pid)) for pid in (folder / "pids").read_text().split()]


@ON_LINUX
@pytest.mark.parametrize(("ending", "code"), [("leave", 7), ("kill", -9), ("end", -15), ("run ends", -15)])
def test_all_descendants_have_gone_when_a_child_has_ended_and_those_of_others_live(tmp_path, ending, code):
    (other := tmp_path / "other").mkdir()
    with supervised():
        neighbour = start(["sh", "-c", FAMILY], cwd=str(other))
        with supervised():
            child = start(["sh", "-c", FAMILY], cwd=str(tmp_path), grace=600)
            family, neighbours = family_in(tmp_path), family_in(other)
            if ending != "run ends":
                {"leave": (tmp_path / "leave").touch, "kill": child.kill, "end": child.end}[ending]()
                child.wait()
        assert child.poll() == code and not any(map(is_running, family))
        assert neighbour.poll() is None and all(map(is_running, neighbours))
    assert not any(map(is_running, neighbours))


def test_a_child_that_ignores_sigterm_is_killed_after_its_grace(tmp_path):
    with supervised():
        child = start(["sh", "-c", "trap '' TERM; touch ready; sleep 600"], cwd=str(tmp_path), grace=0.2)
        wait_for((tmp_path / "ready").exists)
    assert child.poll() == -signal.SIGKILL


@ON_LINUX
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGQUIT])
def test_nothing_outlives_a_run_whose_whole_group_is_killed(tmp_path, number):
    script = "import sys, time; from agent_r1.processes.supervisor import start\n"
    script += "child = start(['sh', '-c', sys.argv[1]], cwd=sys.argv[2]); time.sleep(600)"
    with started([sys.executable, "-c", script, FAMILY, tmp_path], tmp_path / "log", PYTHONPATH=str(ROOT)) as run:
        family = [*family_in(tmp_path), *run.children(recursive=True)]
        os.killpg(run.pid, number)
        wait_for(lambda: not any(map(is_running, family)))


@ON_LINUX
def test_a_program_starts_as_from_a_shell_and_holds_only_the_files_that_it_was_given():
    with supervised(), tempfile.TemporaryFile("w+") as output:
        with pytest.raises(FileNotFoundError):
            start(["no-such-program"])
        script = "echo $WORD >&3; grep SigIgn /proc/$$/status; ls /proc/$$/fd"
        child = start(["sh", "-c", script], env={"WORD": "hej", "PATH": os.defpath}, stdout=output, pass_fds=[output])
        assert child.wait() == 0
        output.seek(0)
        word, _, ignored, *files = output.read().split()
    assert (word, files) == ("hej", ["0", "1", "2", "3"]) and not int(ignored, 16) >> (signal.SIGPIPE - 1) & 1


def handling_of_processes(source):
    tree = ast.parse(source)
    imported = [alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            imported += [f"{node.module}.{alias.name}" for alias in node.names]
    used = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    has_psutil = any(name.partition(".")[0] == "psutil" for name in imported)
    found = {name for name in imported if name.partition(".")[0] in MODULES and name not in ONLY_CONNECTIONS}
    for name in [*imported, *used]:
        owner, _, last = name.rpartition(".")
        kills = has_psutil and last == "kill" and owner != "child"
        if (owner == "os" and last in CALLS) or last in ANYONES or kills or name == "ray.init":
            found.add(name)
    return found


def test_no_other_module_starts_or_kills_a_process():
    for line in ("import subprocess", "from os import kill", "import psutil; each.kill()", "os.fork()"):
        assert handling_of_processes(line)
    files = [path for package in ("agent_r1", "recipes") for path in (ROOT / package).rglob("*.py")]
    others = [path for path in files if path.parent != ROOT / "agent_r1/processes"]
    found = {str(path.relative_to(ROOT)): uses for path in others if (uses := handling_of_processes(path.read_text()))}
    # It asks nvidia-smi one question, also for the scripts, before anything that the supervisor needs is installed.
    assert found.pop("agent_r1/config/gpus.py") == {"subprocess"}
    # It runs inside a sandbox, which runs under the supervisor.
    assert found.pop("agent_r1/processes/sandbox/guest.py") == {"os.execvpe", "os.fork", "os.kill"}
    # The first runs under the supervisor, and the second only connects.
    assert found == {f"agent_r1/backends/verl/{name}.py": {"ray.init"} for name in ("head", "cluster")}
