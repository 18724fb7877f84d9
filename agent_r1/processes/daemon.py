"""The supervisor's own process: a fork server whose children each become a program."""

import fcntl
import os
import pickle
import signal
import socket

from agent_r1.processes.fork_server import serve_forks


def main(control: int) -> None:
    serve_forks(socket.socket(fileno=control), _execute)
    os._exit(0)


def _execute(descriptors: list[int]) -> None:
    """Exec the command that arrives on the first descriptor, or send an error back. The others become 0, 1, 2, ..."""
    channel, *given = (fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, len(descriptors)) for each in descriptors)
    with open(channel, "rb", closefd=False) as file:
        command, environment, folder = pickle.load(file)
    try:
        for number, descriptor in enumerate(given):
            os.dup2(descriptor, number)
        # Python ignores these, and a program would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.chdir(folder)
        os.execvpe(command[0], command, environment)
    except Exception as error:
        os.write(channel, pickle.dumps(error))
