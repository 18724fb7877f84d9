"""The worker processes. A launcher imports the engine; a fork of it loads a game; a fork of that plays one episode.

Each has a single thread, so forking it is safe, and talks to the trainer over a socket pair of its own. Whatever the
engine leaks goes when the fork ends.
"""

import socket
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

from agent_r1.processes.fork_server import serve_forks
from agent_r1.processes.supervisor import FIRST_PASSED
from recipes.alfworld.env.engine import Engine, spare_repeated_work
from recipes.alfworld.env.scene import Failure

Job = Callable[[Engine, Connection], None]


def main() -> None:
    spare_repeated_work()
    serve_forks(socket.socket(fileno=FIRST_PASSED), partial(_run, _hold_game, Engine()))


def _run(job: Job, engine: Engine, descriptors: list[int]) -> None:
    trainer = Connection(descriptors[0])
    try:
        job(engine, trainer)
    except (EOFError, ConnectionError):
        pass
    except BaseException as error:  # The planner calls sys.exit on a game that it cannot read.
        trainer.send(Failure("".join(traceback.format_exception(error, limit=-1)).strip()))


def _hold_game(engine: Engine, trainer: Connection) -> None:
    trainer.send(engine.load(trainer.recv()))
    serve_forks(socket.socket(fileno=trainer.fileno()), partial(_run, _play, engine))


def _play(engine: Engine, trainer: Connection) -> None:
    while True:
        trainer.send(engine.step(trainer.recv()))
