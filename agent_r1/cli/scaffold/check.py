"""Trying a recipe's settings, data, flow and reward without training. A fault raises; a doubt is a warning."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from statistics import mean

from agent_r1.backends.protocols.sampler import Sample, SamplingParams
from agent_r1.chat.format import ChatFormat
from agent_r1.chat.loading import load_chat_format
from agent_r1.config.load import load_config, quoted
from agent_r1.config.recipe import installed_recipes
from agent_r1.config.schema import Config
from agent_r1.data.order import TaskOrder
from agent_r1.data.task_split import load_tasks
from agent_r1.episodes.runner import EpisodeRunner
from agent_r1.episodes.scoring import Scorers
from agent_r1.errors import RunError
from agent_r1.model_input import ModelInput
from agent_r1.runs.diagnosis import diagnose
from agent_r1.runs.terminal import Terminal
from agent_r1.trainer.evaluation import loaded_policy
from agent_r1.trainer.metrics import rollout_metrics
from agent_r1.trainer.preflight import check_config, fitting_tasks
from agent_r1.trajectory import Episode, Task, Termination

TASKS = 4
ROLLOUTS = 4
NO_SIGNAL_ADVICE = (
    "That may be chance in so few. If training says the same, change how hard the tasks are, show examples in the "
    "prompt, or pay for partial success."
)


def check_recipe(name: str, overrides: Sequence[str]) -> None:
    terminal = Terminal()
    overrides = [*overrides, f"recipe={quoted(name)}"]
    config = load_config(overrides)
    scorers = check_config(config, terminal.warn)
    model_path = config.actor_rollout_ref.model.path
    terminal.say(f"Settings: {installed_recipes()[name]}, with profile={config.profile} and {model_path}")
    train, val = _check_data(config, terminal)
    order = TaskOrder(train, config.data.train_batch_size, config.trainer.seed, config.data.shuffle)
    tasks = order.take()[:TASKS]
    config = load_config([f"actor_rollout_ref.rollout.n={ROLLOUTS}", *overrides])
    with loaded_policy(config, train + val, terminal, scorers=scorers) as model, terminal.progress(0, 1):
        assert model.chat is not None
        _check_reward(config, model.chat, scorers, tasks, terminal)
        episodes = model.roll_out(tasks, False) + model.roll_out(val[:1], True)
    _require_success(episodes, "with the model's replies", terminal)
    _describe_rollouts(episodes, terminal)
    terminal.say(f"Found no fault in {name}.", "bold green")


def _check_data(config: Config, terminal: Terminal) -> tuple[list[Task], list[Task]]:
    """Load the training and validation tasks, and keep those whose first prompt fits the length limit."""
    splits = load_tasks(config, terminal.say)
    chat = load_chat_format(config.actor_rollout_ref.model.path, config, terminal.warn)
    train, val = (fitting_tasks(tasks, chat, config, terminal.warn) for tasks in splits)
    limit = chat.prompt_limit(config.data.max_prompt_length)
    terminal.say(f"Data: {len(train)} training and {len(val)} validation tasks, with prompts within {limit} tokens")
    return train, val


class _FixedReply:
    """A sampler that always gives the reply last set with `say`."""

    cache_tokens = 2**40

    def say(self, chat: ChatFormat, reply: str) -> None:
        self._ids = [*chat.encode(reply), min(chat.eos_ids)]

    async def sample(self, prompt: ModelInput, params: SamplingParams) -> Sample:
        ids = self._ids[: params.max_tokens]
        return Sample(ids, [0.0] * len(ids), "stop" if ids == self._ids else "length")


def _check_reward(config: Config, chat: ChatFormat, scorers: Scorers, tasks: list[Task], terminal: Terminal) -> None:
    """Check the reward on an empty reply, which must earn nothing, and on the ground truth as the reply.

    Both go through the flow, since an environment or an evaluator may be what gives the reward.
    """
    config = config.model_copy(deep=True)
    config.actor_rollout_ref.rollout.n = 1

    async def run_episodes(replies: list[tuple[Task, str]]) -> list[Episode]:
        runner, episodes = EpisodeRunner(config, chat, sampler := _FixedReply(), scorers=scorers), []
        for task, reply in replies:
            sampler.say(chat, reply)
            episodes += await runner.run([task])
        return episodes

    labels = [(task, str(task.ground_truth)) for task in tasks if isinstance(task.ground_truth, str | int | float)]
    episodes = asyncio.run(run_episodes([*((task, "") for task in tasks), *labels]))
    silent, knowing = episodes[: len(tasks)], episodes[len(tasks) :]
    _require_success(silent, "with an empty reply, which a model may give", terminal)
    if paid := next((episode for episode in silent if episode.reward > 0 or episode.is_correct), None):
        raise RunError(
            f"An empty reply earns {paid.reward:g}{' and counts as correct' if paid.is_correct else ''} on task "
            f"{paid.task.id}, so the model could learn to say nothing. Give 0 or less for a reply without an answer."
        )
    _require_success(knowing, "with the ground truth as the reply", terminal)
    bare = f", and the bare ground truth {_mean_reward(knowing):.3g}" if knowing else ""
    terminal.say(f"Reward: an empty reply earns {_mean_reward(silent):.3g}{bare}")


def _require_success(episodes: list[Episode], circumstance: str, terminal: Terminal) -> None:
    if failed := [episode for episode in episodes if episode.error]:
        terminal.say(failed[0].traceback or "", "dim")
        raise RunError(
            f"{len(failed)} of {len(episodes)} episodes failed {circumstance}. On task {failed[0].task.id}: "
            f"{failed[0].error}\nFix the code or setting that this names; its traceback is above."
        )


def _describe_rollouts(episodes: list[Episode], terminal: Terminal) -> None:
    endings = Counter(episode.termination for episode in episodes)
    steps = [step for episode in episodes for step in episode.steps]
    terminal.say(
        f"Flow: {len(episodes)} episodes of {len(steps)} steps, ended by "
        f"{', '.join(f'{ending} ({count})' for ending, count in endings.most_common())}; "
        f"mean reward {_mean_reward(episodes):.3g}, {sum(bool(episode.is_correct) for episode in episodes)} correct"
    )
    best = max(episodes, key=lambda episode: episode.reward)
    replies = " | ".join(step.model_response for step in best.steps)
    terminal.say(f"    {best.task.instruction!r:.200}  ->  {replies!r:.300}  (reward {best.reward:.2g})", "dim")
    for finding in diagnose([rollout_metrics(episodes)]):
        terminal.warn(f"{finding.problem} {NO_SIGNAL_ADVICE if finding.name == 'no_signal' else finding.advice}")
    if too_long := endings[Termination.PROMPT_TOO_LONG]:
        terminal.warn(f"{too_long} episodes ended early, as their history outgrew data.max_prompt_length. Raise it.")


def _mean_reward(episodes: list[Episode]) -> float:
    return mean(episode.reward for episode in episodes)
