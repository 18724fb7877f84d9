"""From tasks to scored episodes."""

import asyncio
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any

from agent_r1.backends.protocols.sampler import Sampler, SamplingParams
from agent_r1.chat.format import ChatFormat
from agent_r1.config.schema import Config
from agent_r1.config.secrets import hide
from agent_r1.config.task_sources import by_source
from agent_r1.episodes import mistakes
from agent_r1.episodes.adapters import Policy, adapt
from agent_r1.episodes.clients import GatewayClients
from agent_r1.episodes.endpoint_recorder import EndpointRecorder
from agent_r1.episodes.flows import FlowFactory
from agent_r1.episodes.history_budget import HistoryBudget
from agent_r1.episodes.outcomes import RewardScales
from agent_r1.episodes.recorder import Recorder, ScriptedRecorder
from agent_r1.episodes.scoring import Scorer, Scorers
from agent_r1.episodes.stragglers import Stragglers
from agent_r1.errors import FatalError
from agent_r1.flow.base import PromptTooLongError
from agent_r1.flow.copies import CURRENT_TASK, copy_settings, copy_task
from agent_r1.gateway.responders import OtherModel, OwnModel
from agent_r1.processes.concurrency import being_cancelled, deadline, watched
from agent_r1.processes.workers.calls import isolated_in, start_pool, supervising
from agent_r1.services.endpoint import Endpoint
from agent_r1.trajectory import Episode, Outcome, Task, Termination

TYPO_SIMILARITY = 0.75
FAILURE_ENDINGS = {TimeoutError: Termination.TIMEOUT, PromptTooLongError: Termination.PROMPT_TOO_LONG}


@dataclass(frozen=True)
class _Source:
    """The config, flows and scorer of one task source."""

    config: Config
    flows: FlowFactory
    scorer: Scorer


@dataclass(frozen=True)
class _Batch:
    """What the episodes of one `run` share."""

    is_validation: bool
    budget: HistoryBudget
    clients: GatewayClients


class EpisodeRunner:
    """Rolls out and scores tasks, on a sampler with its chat format or, for evaluation only, on an endpoint."""

    def __init__(
        self,
        config: Config,
        chat: ChatFormat | None,
        policy: Sampler | Endpoint,
        notify: Callable[[str], None] = lambda message: None,
        demonstrator: Callable[[Task, dict[str, Any]], Any] | None = None,
        scorers: Scorers | None = None,
        scales: RewardScales | None = None,
    ) -> None:
        self._scales = scales or RewardScales()
        self._earlier: dict[tuple[str, bool], list[weakref.ref[Episode]]] = {}
        self._demonstrator = demonstrator
        self._config = config
        self._rollout = config.actor_rollout_ref.rollout
        self._chat = chat
        self._policy = policy
        self._notify_once = cache(notify)
        self._sources = {
            name: _Source(
                own, FlowFactory(own.actor_rollout_ref.rollout.agent), scorers[name] if scorers else Scorer(own)
            )
            for name, own in by_source(config).items()
        }
        self._pool = start_pool(config, self._notify_once)
        self._unseen_roles = set(self._rollout.agent.roles)

    async def run(
        self,
        tasks: Sequence[Task],
        seed: str = "",
        is_validation: bool = False,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
        on_group: Callable[[list[Episode]], None] | None = None,
    ) -> list[Episode]:
        """Roll out every task, and return the episodes in order. An episode that fails comes back with its error.

        A caller that takes groups as they end, through `on_group`, must call `RewardScales.settle` on its own batches.
        """
        attempts = self._rollout.val_kwargs.n if is_validation else self._rollout.n
        groups = [[Episode(id=f"{task.id}:{attempt}", task=task) for attempt in range(attempts)] for task in tasks]
        episodes = [episode for group in groups for episode in group]
        pending, ended = enumerate(episodes), Counter[int]()
        stragglers = Stragglers(len(episodes), self._notify_once)
        done = 0

        async def work() -> None:
            nonlocal done
            for place, episode in pending:
                own_seed = f"{seed}/{episode.id}"
                with stragglers.timing(episode), isolated_in(self._pool, own_seed):
                    await self._fill(episode, own_seed, batch)
                done += 1
                on_progress(done, len(episodes))
                ended[number := place // attempts] += 1
                if ended[number] == attempts:
                    if not is_validation:
                        await self._score_group(groups[number], seed)
                    if on_group:
                        on_group(groups[number])

        async with AsyncExitStack() as stack:
            await stack.enter_async_context(supervising(self._pool))
            stack.callback(asyncio.create_task(stragglers.watch()).cancel)
            unlimited = isinstance(self._policy, Endpoint) or self._demonstrator
            budget = HistoryBudget(0 if unlimited else self._policy.cache_tokens)  # type: ignore[union-attr]
            batch = _Batch(is_validation, budget, GatewayClients(self._config, stack, self._notify_once))
            if isinstance(self._policy, Endpoint):
                stack.push_async_callback(self._policy.close)
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in episodes[: self._rollout.agent.max_concurrency]:
                        group.create_task(work())
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        self._check_roles({trajectory.name for episode in episodes for trajectory in episode.trajectories})
        if not on_group:
            self._settle(episodes, seed, is_validation)
        return episodes

    def _check_roles(self, names: set[str]) -> None:
        """Refuse a name in `agent.roles` that looks mistyped, since the policy would take that role and be trained.

        Any other unseen role gets only a warning, as its turn may come later.
        """
        self._unseen_roles -= names
        for role in self._unseen_roles:
            if meant := get_close_matches(role, names - self._rollout.agent.roles.keys(), 1, TYPO_SIMILARITY):
                raise FatalError(
                    f"agent.roles names '{role}', but the flow has a role '{meant[0]}'. Correct the name or, if these "
                    f"are two roles, add agent.roles.{meant[0]}.train=true."
                )
            self._notify_once(f"agent.roles names '{role}', but no trajectory so far has that name.")

    def _settle(self, episodes: list[Episode], seed: str, is_validation: bool) -> None:
        """Settle these episodes with the earlier ones of the same seed: a batch's later part may change the scale."""
        earlier = (reference() for reference in self._earlier.get((seed, is_validation), []))
        batch = [*filter(None, earlier), *episodes]
        self._earlier = {(seed, is_validation): [weakref.ref(episode) for episode in batch]}
        self._scales.settle(batch, is_validation)

    def _sampling_params(self, config: Config, is_validation: bool) -> SamplingParams:
        settings = self._rollout.val_kwargs if is_validation else self._rollout
        return SamplingParams(
            max_tokens=config.data.max_response_length,
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k,
            stop=tuple(self._rollout.stop),
        )

    async def _fill(self, episode: Episode, seed: str, batch: _Batch) -> None:
        source = self._sources[episode.task.source]
        flow = source.flows.name_for(episode.task)
        CURRENT_TASK.set(episode.task)
        try:
            async with deadline(self._rollout.agent.episode_timeout) as time_allowed:
                await watched(self._roll_out(episode, seed, batch), f"the flow {flow}")
        except FatalError:
            raise
        except (Exception, asyncio.CancelledError) as error:
            # A CancelledError that nobody aimed at this task leaked out of the flow, and is the flow's fault.
            if isinstance(error, asyncio.CancelledError) and being_cancelled():
                raise
            if time_allowed.has_passed or not self._was_a_mistake(episode, error):
                self._fail(episode, error, time_allowed.has_passed)
        if episode.outcome.is_charged:
            await self._score_or_fail([episode], source.scorer.score_empty_answer(episode), "the reward function")

    async def _score_group(self, group: list[Episode], seed: str) -> None:
        task, finished = group[0].task, [episode for episode in group if not episode.error]
        if not (reward := self._sources[task.source].scorer.group_reward) or not finished:
            return
        with isolated_in(self._pool, f"{seed}/{task.id}"):
            await self._score_or_fail(finished, reward.add_to(finished), "the group reward")

    async def _score_or_fail(self, episodes: list[Episode], scoring: Coroutine[Any, Any, None], name: str) -> None:
        try:
            async with deadline(self._rollout.agent.episode_timeout) as time_allowed:
                await watched(scoring, name)
        except FatalError:
            raise
        except Exception as error:
            for episode in episodes:
                self._fail(episode, error, time_allowed.has_passed)

    def _fail(self, episode: Episode, error: BaseException, is_late: bool) -> None:
        endings = (ending for kind, ending in FAILURE_ENDINGS.items() if isinstance(error, kind))
        episode.termination = next(endings, Termination.ERROR)
        cause = f"no end within agent.episode_timeout ({self._rollout.agent.episode_timeout} s)" if is_late else error
        episode.error = hide(f"{type(error).__name__}: {cause}", self._config._secrets)
        episode.traceback = hide(traceback.format_exc(), self._config._secrets)
        episode.trajectories, episode.metrics, episode.score, episode.outcome = [], {}, None, Outcome()

    def _was_a_mistake(self, episode: Episode, error: BaseException) -> bool:
        """Whether the error is the policy's mistake. If so, the episode keeps its steps and is rewarded as one."""
        agent = self._sources[episode.task.source].config.actor_rollout_ref.rollout.agent
        if not episode.policy_steps or episode.termination in (Termination.ERROR, Termination.TIMEOUT):
            return False
        if ending := mistakes.ending_of_mistake(error, agent.policy_errors):
            mistakes.end_in_mistake(episode, ending, agent.policy_error_reward)
            reward = agent.policy_error_reward
            paid = "are scored as having no answer" if reward is None else f"get the reward {reward:g}"
            self._notify_once(
                f"Episodes that end in {type(error).__name__} count as the policy's mistake, and {paid} "
                "(agent.policy_error_reward)."
            )
        elif not mistakes.is_outage(error):
            episode.artifacts = {mistakes.LAST_REPLY: episode.last_reply}
        return ending is not None

    async def _roll_out(self, episode: Episode, seed: str, batch: _Batch) -> None:
        source = self._sources[episode.task.source]
        flow = adapt(source.flows.build(episode.task))
        policy = self._policy_for(episode.task, seed, batch, flow.idle_seconds)
        with closing(policy.recorder):
            await flow.run(episode, policy)
        await source.scorer.score(episode)

    def _policy_for(self, task: Task, seed: str, batch: _Batch, idle_seconds: float) -> Policy:
        config = self._sources[task.source].config
        params = self._sampling_params(config, batch.is_validation)
        recorder: Recorder | EndpointRecorder
        responder: OwnModel | OtherModel
        if isinstance(self._policy, Endpoint):
            settings = self._policy, params, self._config.data.apply_chat_template_kwargs
            recorder, responder = EndpointRecorder(*settings, config.data.fetch_images), OtherModel(*settings)
        else:
            assert self._chat is not None
            kind = ScriptedRecorder if self._demonstrator else Recorder
            recorder = kind(self._policy, self._chat, params, config, batch.budget, seed, idle_seconds)
            responder = OwnModel(recorder, self._chat, self._notify_once)
        if self._demonstrator and isinstance(recorder, ScriptedRecorder):
            recorder.script = self._demonstrator(copy_task(task), copy_settings(config.recipe))
        return Policy(
            recorder=recorder,
            responder=responder,
            gateway=batch.clients,
            config=config,
            tokenizer=self._chat and self._chat.tokenizer,
            seed=seed,
            is_validation=batch.is_validation,
        )
