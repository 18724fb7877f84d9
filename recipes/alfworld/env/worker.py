"""The worker processes. A launcher imports the engine; a fork of it loads a game; a fork of that plays one episode.

Each has a single thread, so forking it is safe, and talks to the trainer over a socket pair of its own. Whatever the
engine leaks goes when the fork ends.
"""

import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

from recipes.alfworld.env.engine import Engine, spare_repeated_work
from recipes.alfworld.env.scene import Failure

Job = Callable[[Connection], None]


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Forks leave no zombies.
    trainer = Connection(int(sys.argv[1]))
    spare_repeated_work()
    _fork_on_request(trainer, partial(_hold_game, Engine()))
    # The trainer is gone, perhaps killed. The process group holds only workers, stuck ones among them.
    os.killpg(os.getpid(), signal.SIGKILL)


def _fork_on_request(trainer: Connection, job: Job) -> None:
    """Until the trainer hangs up. A request is the socket on which the fork is to work."""
    gc.freeze()  # Else the collector writes to every object, and each fork ends up with a copy of them all.
    with suppress(EOFError, ConnectionError):
        while True:
            with Connection(recv_handle(trainer)) as connection:
                if os.fork() == 0:
                    trainer.close()
                    _run_and_exit(job, connection)


def _run_and_exit(job: Job, trainer: Connection) -> NoReturn:
    try:
        trainer.send(os.getpid())
        job(trainer)
    except (EOFError, ConnectionError):
        pass
    except BaseException as error:  # The planner calls sys.exit on a game that it cannot read.
        trainer.send(Failure("".join(traceback.format_exception(error, limit=-1)).strip()))
    finally:
        os._exit(0)


def _hold_game(engine: Engine, trainer: Connection) -> None:
    trainer.send(engine.load(trainer.recv()))
    _fork_on_request(trainer, partial(_play, engine))
    with suppress(ChildProcessError):
        os.wait()  # For all its forks: in a container there may be no init to clear away orphans.


def _play(engine: Engine, trainer: Connection) -> None:
    while True:
        trainer.send(engine.step(trainer.recv()))


if __name__ == "__main__":
    main()
