"""Setting up a run, cheapest checks first."""

import asyncio
import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from transformers.utils.logging import disable_progress_bar

from agent_r1.algorithms.advantages import ESTIMATORS
from agent_r1.backends import choice
from agent_r1.chat.format import ChatFormat
from agent_r1.chat.loading import load_chat_format
from agent_r1.config.schema import Config
from agent_r1.config.task_sources import by_source
from agent_r1.data.demonstrations import is_demonstration, is_playable
from agent_r1.data.held_out import Earlier, content_key
from agent_r1.data.order import TaskOrder, order_of
from agent_r1.data.tasks import load_tasks
from agent_r1.episodes.agent_checks import check_flows
from agent_r1.episodes.scoring import Scorers
from agent_r1.errors import ConfigError, DataError, Notify
from agent_r1.model.learner import POLICY_FOLDER
from agent_r1.model.pretrained import load_model_config
from agent_r1.runs.folder import BEST, START_OVER, RunFolder, policy_folder, run_of
from agent_r1.runs.naming import run_directory, similar_runs
from agent_r1.runs.seen_tasks import held_out_by, record_data, trained_keys, validation_changed, warn_of_leak
from agent_r1.runs.status import reporting_status
from agent_r1.runs.terminal import Terminal
from agent_r1.runs.trackers import tracking
from agent_r1.services.managed import services_stopped_afterwards
from agent_r1.trainer.loop import Trainer
from agent_r1.trainer.preflight import check_config, fitting_tasks
from agent_r1.trainer.start import own_copy, starting_policy, with_model
from agent_r1.trainer.teacher import check_teacher, opened_teacher
from agent_r1.trajectory import Task


@dataclass(frozen=True)
class _Inputs:
    """What is known and checked before any weights load."""

    config: Config
    home: RunFolder
    start: Path | None
    """The policy of another run, if this one begins with it."""
    chat: ChatFormat
    train_tasks: list[Task]
    val_tasks: list[Task]


@services_stopped_afterwards()
def launch(config: Config, on_iteration: Callable[[dict[str, float]], object] | None = None) -> Path:
    terminal = Terminal()
    device = "Tinker" if config.backend == "tinker" else config.trainer.device
    terminal.say(
        f"{config.recipe.get('name', 'custom task')} with {config.algorithm.name}: profile={config.profile}, "
        f"backend={config.backend}, {config.actor_rollout_ref.model.path} on {device}",
        "bold",
    )
    scorers = check_config(config, terminal.warn)
    choice.check_machine(config, terminal.warn)
    inputs = _gather_inputs(config, terminal)
    disable_progress_bar()
    with inputs.home.locked(), ExitStack() as stack:
        trainer = _open_trainer(inputs, scorers, terminal, stack)
        folder, only_validates = trainer.folder, config.trainer.val_only
        stack.enter_context(reporting_status(folder, config, None if only_validates else trainer.total_steps))
        stack.enter_context(tracking(inputs.config, folder.path, trainer.step, terminal))
        if only_validates:
            trainer.evaluate()
        else:
            with libraries_left_uncollected():
                trainer.fit(on_iteration or (lambda metrics: None))
            _summarize(folder, trainer.step, terminal)
    return folder.path


def _gather_inputs(config: Config, terminal: Terminal) -> _Inputs:
    home = RunFolder(run_directory(config))
    if resuming := config.trainer.resume_mode != "disable":
        config = home.with_its_arithmetic(home.with_its_tool_format(config))
    _point_to_similar_runs(config, home, terminal)
    start = starting_policy(config, home, launch, terminal.say)
    if parent := run_of(start) if start else None:
        config = parent.with_its_tool_format(config)
    earlier = held_out_by(home if resuming and home.checkpoint_steps() else parent)
    return _Inputs(config, home, start, *_load_inputs(with_model(config, start), earlier, terminal))


def _open_trainer(inputs: _Inputs, scorers: Scorers, terminal: Terminal, stack: ExitStack) -> Trainer:
    """Loads the models, and brings them and the run folder to the newest checkpoint."""
    config, home, chat, warn = inputs.config, inputs.home, inputs.chat, terminal.warn
    if step := home.step_to_resume(config):
        home.set_damage_aside(warn)
        step = home.checkpoint_steps()[-1]
    order = order_of(inputs.train_tasks, config)
    total_steps = _place_order(order, config, home, step)
    trained = _trained_so_far(inputs, order, step, warn)
    start = inputs.start and own_copy(inputs.start, home, config.actor_rollout_ref.model.trust_remote_code, warn)
    with_critic = ESTIMATORS.get(config.algorithm.adv_estimator).critic is not None
    backend = stack.enter_context(choice.opened(with_model(config, start), chat, with_critic, home.path, warn))
    teacher = stack.enter_context(opened_teacher(_teachers_path(config), chat, config, warn))
    event_loop = stack.enter_context(asyncio.Runner()).get_loop()
    if step:
        backend.learners.load(home.checkpoint(step))
    if config.trainer.val_only:
        folder = _begin_evaluation(config, home, step, terminal)
    else:
        folder = _begin_training(config, home, step, total_steps, terminal)
        if step < total_steps:
            folder.describe(config, start)
            record_data(folder, inputs.train_tasks, inputs.val_tasks, step > 0, warn)
    folder.rewind(step, config.trainer)
    terminal.say(f"Run folder: {folder.path}")
    parts = config, backend, chat, order, inputs.val_tasks, folder, terminal, event_loop
    return Trainer(*parts, total_steps, step, trained, scorers, teacher)


def _trained_so_far(inputs: _Inputs, order: TaskOrder, step: int, warn: Notify) -> set[str]:
    """The content keys of those tasks. It warns of validation tasks that are among them, or will be."""
    config, home = inputs.config, inputs.home
    weights = home.checkpoint(step) if step else inputs.start or Path(config.actor_rollout_ref.model.path)
    trained = trained_keys(weights, inputs.val_tasks)
    if step and not home.progress(step):
        trained.update(map(content_key, order.taken_so_far()))
    to_train = set() if config.trainer.val_only else set(map(content_key, inputs.train_tasks))
    warn_of_leak(inputs.val_tasks, trained | to_train, "The model is trained", warn)
    return trained


def _point_to_similar_runs(config: Config, home: RunFolder, terminal: Terminal) -> None:
    if config.trainer.default_local_dir or home.holds_a_run():
        return
    others = {path: keys for path, keys in similar_runs(config).items() if keys and RunFolder(path).checkpoint_steps()}
    if others:
        nearest = min(others, key=lambda path: len(others[path]))
        terminal.say(
            f"This is a new run. One with {', '.join(others[nearest])} exists; to go on with that one under the new "
            f"settings, add trainer.default_local_dir={nearest}"
        )


def _place_order(order: TaskOrder, config: Config, home: RunFolder, step: int) -> int:
    """Bring the order to where the checkpoint left it, and return the number of iterations in the whole run."""
    # Where fresh groups replace others, an epoch has no fixed number of iterations.
    nominal = order.steps_until(config.trainer.total_epochs)
    if progress := home.progress(step):
        order.go_to(progress.epoch, progress.taken, progress.pending)
    elif step:
        order.go_to_step(step, home.settings()["data.train_batch_size"])
    by_epochs = (
        nominal if config.algorithm.filter_groups.enable else step + order.steps_until(config.trainer.total_epochs)
    )
    return config.trainer.total_training_steps or by_epochs


def _teachers_path(config: Config) -> str | None:
    path = config.teacher.model.path
    return str(policy_folder(Path(path))) if path and run_of(Path(path)) else path


@contextmanager
def libraries_left_uncollected() -> Iterator[None]:
    """Each full garbage collection would otherwise spend a quarter of a second on what torch and transformers hold."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _load_inputs(config: Config, earlier: Earlier, terminal: Terminal) -> tuple[ChatFormat, list[Task], list[Task]]:
    train_tasks, val_tasks = load_tasks(config, terminal.say, earlier)
    to_play = [task for task in train_tasks if not is_demonstration(task)]
    sources = by_source(config)
    if config.imitates and (unshown := [task for task in to_play if not sources[task.source].data.demonstrator]):
        raise DataError(
            f"The task {unshown[0].id} is no demonstration. Give data.train_files a `messages` or `conversations` "
            "column, or the folder of a run, or set data.demonstrator."
        )
    to_play += [task for task in val_tasks if is_playable(task, config)]
    check_flows(config, to_play)
    chat = load_chat_format(config.actor_rollout_ref.model.path, config, terminal.warn)
    terminal.say(f"Tool calls: {chat.describe()}.", "dim")
    if teacher := _teachers_path(config):
        check_teacher(teacher, chat, config)
    if config.critic.model.path:
        critic = load_model_config(
            config.critic.model.path, "critic.model.path", config.actor_rollout_ref.model.trust_remote_code
        ).get_text_config()
        if critic.vocab_size < len(chat.tokenizer):
            raise ConfigError(
                "critic.model.path: the critic reads the policy's tokens, so it needs the same tokenizer."
            )
    train_tasks, val_tasks = (fitting_tasks(tasks, chat, config, terminal.warn) for tasks in (train_tasks, val_tasks))
    terminal.say(f"{len(train_tasks)} training tasks, {len(val_tasks)} validation tasks. Loading the model.")
    return chat, train_tasks, val_tasks


def _begin_evaluation(config: Config, home: RunFolder, step: int, terminal: Terminal) -> RunFolder:
    weights = home.checkpoint(step) if step else f"{config.actor_rollout_ref.model.path} as it is, not a checkpoint"
    terminal.say(f"Evaluating {weights}.", "bold")
    folder = RunFolder(home.unused_subfolder("evaluations")) if home.holds_a_run() else home
    folder.describe(config)
    return folder


def _begin_training(config: Config, folder: RunFolder, step: int, total_steps: int, terminal: Terminal) -> RunFolder:
    if step:
        done = f"This run already has its {total_steps} steps. Raise trainer.total_training_steps to go on."
        terminal.say(f"{done} {START_OVER}" if step >= total_steps else f"Resuming from step {step}.")
        if changes := folder.changed_settings(config):
            terminal.warn(f"Settings differ from the run so far: {', '.join(changes)}.")
    elif folder.holds_a_run():
        terminal.say(f"Starting over. What the folder held is now in {folder.archive()}.")
    return folder


def _summarize(folder: RunFolder, step: int, terminal: Terminal) -> None:
    terminal.summary(folder.metrics()[-1:] if validation_changed(folder) else folder.metrics())
    if (folder.checkpoint(step) / POLICY_FOLDER).is_dir():
        terminal.say(f"The model is in {folder.checkpoint(step) / POLICY_FOLDER}")
    elif step not in folder.checkpoint_steps():
        terminal.say("The model was not saved, as trainer.save_freq says never.")
    if (best := folder.path / BEST).exists() and best.resolve() != folder.checkpoint(step).resolve():
        terminal.say(f"The one that validated best, {best.resolve().name}, is in {best / POLICY_FOLDER}")
