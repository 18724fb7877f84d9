"""Rolling out episodes without training: to measure a model, or to watch a flow."""

import asyncio
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from agent_r1 import files
from agent_r1.backends.protocols.sampler import Sampler
from agent_r1.chat.format import ChatFormat
from agent_r1.chat.reply import read_reply
from agent_r1.config.schema import Config, ModelConfig
from agent_r1.config.secrets import without_secrets
from agent_r1.data.task_split import Split
from agent_r1.episodes.agent_checks import check_agent, check_flows
from agent_r1.episodes.outcomes import RewardScales
from agent_r1.episodes.runner import EpisodeRunner
from agent_r1.episodes.scoring import Scorers
from agent_r1.errors import RunError
from agent_r1.processes.concurrency import new_event_loop
from agent_r1.runs.diagnosis import UNFINISHED_ADVICE
from agent_r1.runs.folder import RunFolder, policy_folder, run_of
from agent_r1.runs.manifest import Manifest
from agent_r1.runs.report import Report
from agent_r1.runs.rollouts import rollouts_name, write_rollouts
from agent_r1.runs.status import reporting_status
from agent_r1.runs.terminal import Terminal
from agent_r1.runs.weights import ADAPTER, POLICY
from agent_r1.services.endpoint import Endpoint
from agent_r1.services.managed import services_stopped_afterwards
from agent_r1.trainer.metrics import too_many_failed, validation_metrics
from agent_r1.trainer.start import starting_model, write_whole_model
from agent_r1.trajectory import Episode, Task

TRIAL_TASKS = 4


@dataclass(frozen=True)
class LoadedPolicy:
    roll_out: Callable[[Sequence[Task], bool], list[Episode]]
    """Rolls out the given tasks, as validation if the second argument is true."""
    chat: ChatFormat | None


@contextmanager
def loaded_policy(
    config: Config,
    tasks: list[Task],
    terminal: Terminal,
    endpoint: Endpoint | None = None,
    scorers: Scorers | None = None,
    scales: RewardScales | None = None,
) -> Iterator[LoadedPolicy]:
    with services_stopped_afterwards(), ExitStack() as stack:
        check_flows(config, tasks)
        if endpoint:
            chat, runner = None, EpisodeRunner(config, None, endpoint, terminal.warn, scorers=scorers, scales=scales)
        else:
            chat, sampler = load_policy(config, terminal, stack)
            runner = EpisodeRunner(config, chat, sampler, terminal.warn, scorers=scorers, scales=scales)
        loop = stack.enter_context(asyncio.Runner(loop_factory=new_event_loop))

        def roll_out(some: Sequence[Task], is_validation: bool) -> list[Episode]:
            def show(done: int, total: int) -> None:
                terminal.phase(f"episode {done}/{total}")

            return loop.run(runner.run(some, str(config.trainer.seed), is_validation, show))

        yield LoadedPolicy(roll_out, chat)


def roll_out(config: Config, tasks: list[Task], endpoint: Endpoint | None = None) -> list[Episode]:
    """Roll out tasks as validation does, with the settings' model or an endpoint, and write no run folder.

    It takes `agent.max_concurrency` tasks at a time, and stops after a round in which more than
    `trainer.max_failed_share` fail, so that an outage does not fail every task.
    """
    terminal, size, episodes = Terminal(), config.actor_rollout_ref.rollout.agent.max_concurrency, []
    with loaded_policy(config, tasks, terminal, endpoint, check_agent(config)) as model, terminal.progress(0, 1):
        for start in range(0, len(tasks), size):
            episodes += (latest := model.roll_out(tasks[start : start + size], True))
            terminal.say(f"{len({each.task.id for each in episodes if not each.error})} of {len(tasks)} done")
            if too_many_failed(latest, config.trainer.max_failed_share):
                break
    return episodes


def with_trained_policy(config: Config, keeps_adapter: bool, is_run: bool = False) -> Config:
    """The config with a model path that names a run resolved to that run's newest checkpoint.

    The adapter that such a run began with is part of its checkpoints, so it is applied again only with `keeps_adapter`.
    """
    config = config.model_copy(deep=True)
    model = config.actor_rollout_ref.model
    run = run_of(path := Path(model.path).expanduser())
    if path.is_dir():
        model.path = str(policy_folder(path).resolve())
    began_with_adapter = run and run.settings().get(ADAPTER)
    if (is_run or began_with_adapter) and not keeps_adapter:
        model.lora_adapter_path = None
    return run.passed_on(config) if run else config


def load_policy(config: Config, terminal: Terminal, stack: ExitStack) -> tuple[ChatFormat, Sampler]:
    """Load the policy for inference only, and return its chat format and the built-in sampler."""
    # Imported here, so that measuring an endpoint does not load torch.
    from transformers.utils.logging import disable_progress_bar

    from agent_r1.backends import choice
    from agent_r1.backends.local.learners import LocalLearners
    from agent_r1.backends.local.sampling import SharedWeights
    from agent_r1.chat.loading import load_chat_format

    disable_progress_bar()
    config = config.model_copy(deep=True)
    is_unchecked = _choose_weights(config.actor_rollout_ref.model, stack)
    _keep_only_sampling(config, terminal)
    choice.check_machine(config, terminal.warn)
    model = config.actor_rollout_ref.model
    chat = load_chat_format(model.path, config, terminal.warn)
    learners = stack.enter_context(closing(LocalLearners(config, chat, False, terminal.warn, trains=False)))
    if is_unchecked:
        learners.require_policy_of(Path(str(model.lora_adapter_path)))
    return chat, SharedWeights(learners, config, chat).sampler


def _choose_weights(model: ModelConfig, stack: ExitStack) -> bool:
    """Point the settings at weights that can be loaded. Returns whether an adapter has yet to be checked."""
    from agent_r1.config.pretrained import load_model_config
    from agent_r1.engine.frozen_weights import was_dequantized
    from agent_r1.engine.reference_logprobs import read_fingerprint

    if run_of(Path(model.path)):
        model.path = str(policy_folder(Path(model.path)))
    if (policy := Path(model.path)).joinpath("adapter_config.json").is_file():
        if (recorded := read_fingerprint(policy)) and recorded.quantization and not model.lora_adapter_path:
            from agent_r1.engine.adapters import base_of

            # Merged, it might not fit the machine that trained it.
            model.path, model.quantization = starting_model(policy) or base_of(policy), "nf4"
            model.lora_adapter_path = str(policy)
            return True
        model.path = stack.enter_context(tempfile.TemporaryDirectory(prefix="agent_r1-merged-"))
        write_whole_model(policy, Path(model.path), None, model.trust_remote_code, lambda note: None)
        model.quantization = None
    elif model.quantization and was_dequantized(load_model_config(model.path, POLICY, model.trust_remote_code)):
        model.quantization = None
    return False


def _keep_only_sampling(config: Config, terminal: Terminal) -> None:
    own = config.actor_rollout_ref
    places = {"backend": not config.backend_spec.in_process and config.backend, "rollout.server": own.rollout.server}
    if elsewhere := [f"{key}={value}" for key, value in places.items() if value]:
        terminal.say(f"This command samples in its own process, so it does not use {' or '.join(elsewhere)}.")
    config.backend, own.rollout.server, config.trainer.n_gpus_per_node, config.trainer.nnodes = "local", None, 1, 1
    own.actor.use_kl_loss = config.algorithm.use_kl_in_reward = False
    own.model.train_only, own.model.lora_rank = [], 0
    if adapter := own.model.lora_adapter_path:
        from agent_r1.engine.adapters import read_settings

        path = Path(adapter).expanduser()
        own.model.lora_adapter_path = str(policy_folder(path)) if path.is_dir() else adapter
        lora = read_settings(own.model.lora_adapter_path)
        own.model.lora_rank = max([lora.r, *lora.rank_pattern.values()])


def evaluate(
    config: Config,
    split: Split,
    manifest: Manifest,
    folder: RunFolder,
    endpoint: Endpoint | None,
    scorers: Scorers,
    scales: RewardScales | None,
) -> None:
    terminal, tasks = Terminal(), split.val
    with folder.locked(), ExitStack() as stack:
        if any(path.name != ".lock" for path in folder.path.iterdir()):
            raise RunError(f"{folder.path} is not empty. Choose another --output.")
        with loaded_policy(config, tasks, terminal, endpoint, scorers, scales) as model, terminal.progress(0, 1):
            # A few first, so that a wrong key or a broken flow shows at once.
            episodes = model.roll_out(tasks[:TRIAL_TASKS], True)
            if not all(episode.error for episode in episodes):
                episodes += model.roll_out(tasks[TRIAL_TASKS:], True)
        folder.describe(config, manifest)
        stack.enter_context(reporting_status(folder, config))
        failed = folder.record_failures(0, episodes, validating=True)
        terminal.failures(episodes)
        if len(failed) < len(episodes):
            _report(config, episodes, split.notes, model.chat, folder, endpoint, terminal)
        if too_many_failed(episodes, config.trainer.max_failed_share):
            raise RunError(
                f"{len(failed)} of {len(episodes)} episodes failed, as with: {failed[0].error}\n"
                f"Tracebacks are in {folder.path / 'errors.jsonl'}."
            )


def _report(
    config: Config,
    episodes: list[Episode],
    notes: list[str],
    chat: ChatFormat | None,
    folder: RunFolder,
    endpoint: Endpoint | None,
    terminal: Terminal,
) -> None:
    metrics = validation_metrics(episodes, config.actor_rollout_ref.rollout.val_kwargs.n)
    report = Report.of(episodes)
    folder.append("metrics.jsonl", [{"step": 0, **metrics}])
    write_rollouts(folder.path / rollouts_name("val", 0), episodes, chat)
    files.write_text(
        folder.path / "report.json",
        json.dumps(
            asdict(report) | {"notes": notes} | without_secrets({"base_url": endpoint and endpoint.base_url}), indent=2
        ),
    )
    terminal.say("\n".join([str(report), *notes]), "bold green")
    for name, value in metrics.items():
        label = name.removeprefix("val-aux/").rpartition("/")[0]
        if name.startswith("val-aux/") and label and (value or not label.endswith("_calls")):
            terminal.say(f"{label}: {value:.3g}")
    if cut_off := sum(episode.termination == "response_too_long" for episode in episodes):
        terminal.warn(f"{cut_off} episodes ended in a reply that was cut off. Raise data.max_response_length.")
    if unfinished := sum(
        read_reply(step.model_response).ended_in_reasoning for each in episodes for step in each.policy_steps
    ):
        terminal.warn(f"{unfinished} replies end inside their reasoning. {UNFINISHED_ADVICE}")
    terminal.say(f"Run folder: {folder.path}")
