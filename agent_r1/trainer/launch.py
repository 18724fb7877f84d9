"""Setting up a run, cheapest checks first."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from transformers.utils.logging import disable_progress_bar

from agent_r1.algorithms.advantages import ESTIMATORS
from agent_r1.backends import choice
from agent_r1.backends.memory_check import check_memory
from agent_r1.backends.protocols.checkpoint import POLICY_FOLDER
from agent_r1.chat.format import ChatFormat
from agent_r1.config.pretrained import load_model_config
from agent_r1.config.schema import Config
from agent_r1.data.identity import task_key
from agent_r1.data.order import TaskOrder, order_of
from agent_r1.data.task_split import Split
from agent_r1.episodes.scoring import Scorers
from agent_r1.errors import ConfigError
from agent_r1.processes.concurrency import in_thread, new_event_loop
from agent_r1.processes.garbage import libraries_left_uncollected
from agent_r1.runs.code import UserCode
from agent_r1.runs.folder import BEST, START_OVER, RunFolder
from agent_r1.runs.manifest import Changes, Manifest
from agent_r1.runs.naming import run_directory, similar_runs
from agent_r1.runs.paired import verdicts
from agent_r1.runs.results import read_scores
from agent_r1.runs.reward_scales import copy_scales
from agent_r1.runs.seen_tasks import read_outcomes, trained_keys
from agent_r1.runs.source_files import reload_edited_modules
from agent_r1.runs.status import reporting_status
from agent_r1.runs.terminal import Terminal
from agent_r1.runs.trackers import tracking
from agent_r1.runs.weights import CRITIC, weight_fingerprints
from agent_r1.services.managed import services_stopped_afterwards
from agent_r1.trainer import resuming
from agent_r1.trainer.inputs import Inputs, stored_manifest
from agent_r1.trainer.loop import Trainer
from agent_r1.trainer.preflight import check_config
from agent_r1.trainer.run import Run
from agent_r1.trainer.start import warm_start_config, with_own_copies
from agent_r1.trainer.teacher import check_teacher, opened_teacher


@services_stopped_afterwards()
def launch(
    config: Config, on_iteration: Callable[[dict[str, float]], object] | None = None, terminal: Terminal | None = None
) -> Path:
    terminal = terminal or Terminal()
    device = config.backend_spec.service or config.trainer.device
    terminal.say(
        f"{config.recipe.get('name', 'custom task')} with {config.algorithm.name}: profile={config.profile}, "
        f"backend={config.backend}, {config.actor_rollout_ref.model.path} on {device}",
        "bold",
    )
    reload_edited_modules()
    scorers = check_config(config, terminal.warn)
    choice.check_machine(config, terminal.warn)
    home = RunFolder(run_directory(config))
    stored = stored_manifest(config, home)
    _point_to_similar_runs(config, home, terminal)
    needs_warm_start = config.trainer.warm_start and not (config.imitates or stored)
    inputs = Inputs.read(
        config, home, stored, _warm_start(config, terminal) if needs_warm_start else None, terminal.say
    )
    chat = inputs.fit_to_model(terminal)
    disable_progress_bar()
    with home.locked(), ExitStack() as stack:
        return _run(inputs, chat, scorers, terminal, stack, on_iteration or (lambda metrics: None))


def _run(
    inputs: Inputs,
    chat: ChatFormat,
    scorers: Scorers,
    terminal: Terminal,
    stack: ExitStack,
    on_iteration: Callable[[dict[str, float]], object],
) -> Path:
    config, home, split, warn = inputs.config, inputs.home, inputs.split, terminal.warn
    inputs.models = with_own_copies(inputs.models, home, config, warn)
    _check_other_models(loadable := inputs.loadable, chat)
    if inputs.stored:
        home.set_damage_aside(warn)
    step = home.checkpoint_steps()[-1] if inputs.stored else 0
    order = order_of(split.train, config)
    total_steps = _place_order(order, config, home, step)
    code, only_validates = inputs.user_code(), config.trainer.val_only
    if step >= total_steps and not only_validates and (config.trainer.test_freq <= 0 or home.ends_in_validation(step)):
        _show_finished(inputs, code, step, terminal, stack)
        return home.path
    if inputs.stored and not only_validates:
        resuming.require_consent(inputs.changes(inputs.manifest(code, with_weights=False)), config, home, False)

    with_critic = ESTIMATORS.get(config.algorithm.adv_estimator).critic is not None
    check_memory(loadable, with_critic, chat.context_length, lambda line: terminal.say(line, "dim"))
    terminal.say("Loading the model.")
    reading_weights = in_thread(partial(weight_fingerprints, inputs.models))
    backend = stack.enter_context(choice.opened(loadable, chat, with_critic, home.path, warn))
    teacher = stack.enter_context(opened_teacher(loadable.teacher.model.path, chat, config, warn))
    reading_weights.result()
    changes = inputs.changes(manifest := inputs.manifest(code))
    resuming.require_same_start(changes, config, home)
    if not only_validates:
        resuming.require_consent(changes, config, home, False)
    if step:
        backend.learners.load(home.checkpoint(step))
        if backend.sampler_state:
            backend.sampler_state.load(home.checkpoint(step))
    if only_validates:
        folder = _begin_evaluation(inputs, manifest, changes, step, terminal)
    else:
        folder = _begin_training(inputs, manifest, changes, step, terminal)
        stack.callback(_record_state_of_objects, home, code)
    terminal.say(f"Run folder: {folder.path}")

    run = Run(
        config=config,
        backend=backend,
        teacher=teacher,
        chat=chat,
        scorers=scorers,
        order=order,
        val_tasks=split.val,
        first_step=step,
        total_steps=total_steps,
        trained=_trained_so_far(inputs, order, step),
        folder=folder,
        terminal=terminal,
        event_loop=stack.enter_context(asyncio.Runner(loop_factory=new_event_loop)).get_loop(),
    )
    trainer = Trainer(run)
    stack.enter_context(reporting_status(folder, config, None if only_validates else total_steps))
    stack.enter_context(tracking(config, folder.path, step, terminal))
    if only_validates:
        trainer.evaluate()
        _explain_figures(split, terminal)
    else:
        with libraries_left_uncollected():
            trainer.fit(on_iteration)
        _summarize(folder, trainer.step, split, terminal)
    return folder.path


def _warm_start(config: Config, terminal: Terminal) -> Path:
    """Train the SFT warm start, or reuse it if its inputs are unchanged, and return its run folder.

    Other runs share it, and keep their own copies of its weights.
    """
    warm = warm_start_config(config)
    home, steps = RunFolder(run_directory(warm)), warm.trainer.total_training_steps
    if stored := stored_manifest(warm, home):
        inputs = Inputs.read(warm, home, stored, None, lambda message: None)
        changes = inputs.changes(inputs.manifest(inputs.user_code()))
        if changes.needs_consent and config.trainer.resume_mode != "accept_changes":
            terminal.say(
                f"Since the warm start in {home.path} was trained, this has changed: {changes}. "
                f"It is trained anew. To keep it, stop now and add {resuming.ACCEPT}."
            )
            warm.trainer.resume_mode = "disable"
        elif steps and home.checkpoint_steps()[-1] >= steps:
            terminal.say(f"Starting from the warm start in {home.path}.")
            return home.path
        else:
            warm.trainer.resume_mode = "accept_changes"
    terminal.say(
        "This run begins with a warm start, as run_sft.sh trains it. To go without, add trainer.warm_start=false."
    )
    return launch(warm)


def _point_to_similar_runs(config: Config, home: RunFolder, terminal: Terminal) -> None:
    if config.trainer.default_local_dir or home.holds_a_run():
        return
    others = {path: keys for path, keys in similar_runs(config).items() if keys and RunFolder(path).checkpoint_steps()}
    others = {
        path: keys
        for path, keys in others.items()
        if (found := RunFolder(path).manifest()) and not found.misfit(config)
    }
    if others:
        nearest = min(others, key=lambda path: len(others[path]))
        terminal.say(
            f"This is a new run. One with {', '.join(others[nearest])} exists; to go on with that one under the new "
            f"settings, add trainer.default_local_dir={nearest}"
        )


def _check_other_models(config: Config, chat: ChatFormat) -> None:
    if config.teacher.model.path:
        check_teacher(config.teacher.model.path, chat, config)
    if path := config.critic.model.path:
        critic = load_model_config(path, CRITIC, config.actor_rollout_ref.model.trust_remote_code).get_text_config()
        if critic.vocab_size < len(chat.tokenizer):
            raise ConfigError(f"{CRITIC}: the critic reads the policy's tokens, so it needs the same tokenizer.")


def _place_order(order: TaskOrder, config: Config, home: RunFolder, step: int) -> int:
    """Move the task order to where the checkpoint left it, and return the run's total number of iterations."""
    # Where fresh groups replace others, an epoch has no fixed number of iterations.
    nominal = order.steps_until(config.trainer.total_epochs)
    if progress := home.progress(step):
        order.go_to(progress.epoch, progress.taken, progress.pending)
    elif step:
        order.go_to_step(step, home.settings()["data.train_batch_size"])
    order.restore(step, read_outcomes(home.checkpoint(step)))
    is_in_turn = not (config.algorithm.filter_groups.enable or order.chooser)
    by_epochs = step + order.steps_until(config.trainer.total_epochs) if is_in_turn else nominal
    return config.trainer.total_training_steps or by_epochs


def _trained_so_far(inputs: Inputs, order: TaskOrder, step: int) -> set[str]:
    listed = trained_keys(inputs.home.checkpoint(step)) if step else set()
    return inputs.split.seen | (set(map(task_key, order.taken_so_far())) if listed is None else listed)


def _begin_evaluation(inputs: Inputs, manifest: Manifest, changes: Changes, step: int, terminal: Terminal) -> RunFolder:
    home, path = inputs.home, inputs.config.actor_rollout_ref.model.path
    terminal.say(f"Evaluating {home.checkpoint(step) if step else f'{path} as it is, not a checkpoint'}.", "bold")
    if changes.measures_otherwise:
        terminal.say(f"The run's own figures were measured before this changed: {changes}.")
    folder = RunFolder(home.unused_subfolder("evaluations")) if home.holds_a_run() else home
    folder.describe(inputs.config, replace(manifest, copies={}))
    if step and not changes.may_change_rewards:
        copy_scales(home, folder, step)
    return folder


def _begin_training(inputs: Inputs, manifest: Manifest, changes: Changes, step: int, terminal: Terminal) -> RunFolder:
    config, home = inputs.config, inputs.home
    if inputs.stored:
        terminal.say(f"Resuming from step {step}.")
        if changes:
            terminal.warn(f"This differs from the run so far: {changes}.")
        manifest = resuming.accept(home, inputs.stored, manifest, changes, config.trainer, terminal.say)
    elif home.holds_a_run():
        terminal.say(f"Starting over. What the folder held is now in {home.archive()}.")
    home.describe(config, manifest)
    home.rewind(step)
    home.prune(config.trainer)
    return home


def _show_finished(inputs: Inputs, code: UserCode, step: int, terminal: Terminal, stack: ExitStack) -> None:
    """Report on a run that has all its steps. It loads no model, and prunes only what the run was about to."""
    config, home, stored = inputs.config, inputs.home, inputs.stored
    assert stored is not None
    changes = inputs.changes(manifest := inputs.manifest(code))
    resuming.require_same_start(changes, config, home)
    resuming.require_consent(changes, config, home, True)
    terminal.say(f"This run already has its {step} steps. Raise trainer.total_training_steps to go on. {START_OVER}")
    keeping = resuming.keeping_of(home)
    if changes or stored.code is None:
        resuming.accept(home, stored, manifest, changes, keeping, terminal.say).write(home.path)
    home.rewind(step)
    home.prune(keeping)
    terminal.say(f"Run folder: {home.path}")
    stack.enter_context(reporting_status(home, config, step))
    stack.enter_context(tracking(config, home.path, step, terminal))
    _summarize(home, step, inputs.split, terminal)


def _record_state_of_objects(home: RunFolder, code: UserCode) -> None:
    """Record the user's objects' final state in the manifest, so that a resume does not count it as a change."""
    with suppress(OSError):
        if (states := code.object_fingerprints()) and (manifest := home.manifest()) and manifest.code:
            manifest.code |= {name: list(dict.fromkeys([*manifest.code[name], own])) for name, own in states.items()}
            manifest.write(home.path)


def _summarize(folder: RunFolder, step: int, split: Split, terminal: Terminal) -> None:
    manifest = folder.manifest()
    assert manifest is not None
    if manifest.is_unmeasured_at(step):
        terminal.say("It has not been measured since these changes. For that, add trainer.val_only=true.")
    else:
        history = folder.metrics()[-1:] if manifest.measured_since else folder.metrics()
        before = read_scores(folder.path, 0) if history[0]["step"] == 0 < step else {}
        terminal.summary(history, verdicts(before, read_scores(folder.path, history[-1]["step"])))
        _explain_figures(split, terminal)
    if (folder.checkpoint(step) / POLICY_FOLDER).is_dir():
        terminal.say(f"The model is in {folder.checkpoint(step) / POLICY_FOLDER}")
    elif step not in folder.checkpoint_steps():
        terminal.say("The model was not saved, as trainer.save_freq says never.")
    if (best := folder.path / BEST).exists() and best.resolve() != folder.checkpoint(step).resolve():
        terminal.say(f"The one that validated best, {best.resolve().name}, is in {best / POLICY_FOLDER}")


def _explain_figures(split: Split, terminal: Terminal) -> None:
    for note in split.notes:
        terminal.say(note, "bold")
