"""The engine's worker processes, on real games."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks.alfworld_engine import fresh_transcript, pooled_transcript, workers
from recipes.alfworld.env.games import GameFile
from recipes.alfworld.env.pool import GamePool, Limits
from recipes.alfworld.env.processes import EngineError, launcher
from tests.helpers.alfworld_games import LAMP, MUG, game_path, needs_engine
from tests.helpers.processes import wait_for
from tests.helpers.support import ROOT

pytestmark = needs_engine
LIMITS = Limits(workers=4, max_open_games=2, engine_timeout=120)


@pytest.fixture
def lamp(real_data):
    return GameFile(game_path(real_data, LAMP))


def assert_end(processes):
    def is_running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while any(map(is_running, processes)):
        assert time.monotonic() < deadline, processes
        time.sleep(0.02)


@pytest.mark.parametrize("max_open_games", [1, 2])
def test_eight_concurrent_games_give_the_transcripts_of_serial_ones(real_data, monkeypatch, max_open_games):
    files = [GameFile(game_path(real_data, name)) for name in (LAMP, MUG)]
    pool, holders, open_games, most = GamePool(Limits(4, max_open_games, 120)), set(), [], []

    async def episode(rollout):
        async with pool.open(files[rollout // 4]) as game:
            holders.add(psutil.Process(game.worker.pid).ppid())
            open_games.append(rollout // 4)
            most.append(len(set(open_games)))
            transcript = await pooled_transcript(game, rollout, 4)
            open_games.remove(rollout // 4)
            return transcript

    async def both():
        together = await asyncio.gather(*map(episode, range(8)))
        assert len(holders) == 2 and max(most) <= max_open_games
        return together, [await episode(rollout) for rollout in reversed(range(8))][::-1]

    together, serial = asyncio.run(both())
    assert together == serial and len({tuple(each) for each in together}) == 8
    if max_open_games == 2:
        monkeypatch.setattr(sys, "argv", sys.argv)  # The planner overwrites it.
        assert together[5] == fresh_transcript(files[1].path, 5, 4)


def test_memory_and_open_files_are_flat_over_200_resets(lamp):
    async def readings():
        pool, sizes = GamePool(LIMITS), []
        for number in range(200):
            async with pool.open(lamp) as game:
                if number in (10, 199):
                    await game.step("look")
                    player = psutil.Process(game.worker.pid)
                    family = [player, player.parent(), workers()[0]]
                    files = sum(each.num_fds() for each in [*family, psutil.Process()])
                    sizes.append((sum(each.memory_info().rss for each in family), files, family[1].pid))
        return sizes

    early, late = asyncio.run(readings())
    assert late[0] < 1.02 * early[0] and late[1] <= early[1] and late[2] == early[2]


def test_a_worker_that_dies_or_hangs_costs_only_its_own_episode(lamp):
    async def scenario():
        pool = GamePool(LIMITS)
        async with pool.open(lamp) as dying, pool.open(lamp) as hanging, pool.open(lamp) as healthy:
            stuck, player = psutil.Process(hanging.worker.pid), psutil.Process(healthy.worker.pid)
            holder, holding, first = player.parent(), pool._originals[lamp].loaded[0], launcher()
            os.kill(dying.worker.pid, signal.SIGKILL)
            with pytest.raises(EngineError, match="game.tw-pddl died"):
                await dying.step("look")
            stuck.suspend()
            with pytest.raises(TimeoutError, match="recipe.engine_timeout"):
                await hanging.worker.ask("look", 0.1)
            assert_end([stuck])
            scene = await healthy.step("go to desk 1")
            parents = [holder, psutil.Process(launcher().pid)]
            for process in parents:
                process.kill()
            assert_end([*parents, player])
            wait_for(lambda: not holding.is_alive and not first.is_alive)
            async with pool.open(lamp) as later:
                assert await later.step("go to desk 1") == scene
                assert later.scene.text.startswith("You arrive")

    asyncio.run(scenario())


def test_a_broken_game_is_named_and_gives_up_its_place(lamp, tmp_path):
    (tmp_path / "broken.tw-pddl").write_text("{}")

    async def scenario():
        pool = GamePool(Limits(1, 1, 120))
        with pytest.raises(EngineError, match="(?s)broken.tw-pddl.*pddl_domain"):
            async with pool.open(GameFile(tmp_path / "broken.tw-pddl")):
                pass
        async with asyncio.timeout(120), pool.open(lamp) as game:
            assert "Your task is to" in game.scene.text

    asyncio.run(scenario())


TRAINER = """
import asyncio, pathlib, sys
from recipes.alfworld.env.games import GameFile
from recipes.alfworld.env.pool import GamePool, Limits

async def main():
    async with GamePool(Limits(1, 1, 120)).open(GameFile(pathlib.Path(sys.argv[1]))) as game:
        print(game.worker.pid, flush=True)
        sys.stdin.read()

asyncio.run(main())
"""


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_no_worker_outlives_the_trainer_not_even_a_stuck_one(lamp, ending):
    command = [sys.executable, "-c", TRAINER, str(lamp)]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        psutil.Process(int(trainer.stdout.readline())).suspend()
        family = psutil.Process(trainer.pid).children(recursive=True)
        if ending == "kill":
            trainer.kill()
    assert len(family) == 4
    assert_end(family)
