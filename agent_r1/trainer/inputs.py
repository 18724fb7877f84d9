"""A run's inputs (settings, model paths and tasks), read and checked before any weights load."""

from dataclasses import dataclass, replace
from pathlib import Path

from agent_r1.algorithms.advantages import ESTIMATORS
from agent_r1.algorithms.losses import POLICY_LOSSES
from agent_r1.backends.protocols.checkpoint import POLICY_FOLDER
from agent_r1.chat.format import ChatFormat
from agent_r1.chat.loading import load_chat_format
from agent_r1.config.load import DTYPE
from agent_r1.config.schema import Config
from agent_r1.config.task_sources import by_source
from agent_r1.data.demonstrations import can_roll_out, is_demonstration
from agent_r1.data.migrations import adapts_experts, trained_on_other_tasks
from agent_r1.data.task_split import Split, split_tasks
from agent_r1.episodes.agent_checks import check_flows
from agent_r1.errors import DataError, Notify
from agent_r1.runs.code import UserCode
from agent_r1.runs.folder import RunFolder, run_of
from agent_r1.runs.manifest import Changes, Manifest
from agent_r1.runs.seen_tasks import history_of
from agent_r1.runs.terminal import Terminal
from agent_r1.runs.weights import ADAPTER, POLICY, weight_fingerprints
from agent_r1.trainer.preflight import fitting_tasks
from agent_r1.trainer.resuming import require_fit
from agent_r1.trainer.start import locate_models, with_models


def stored_manifest(config: Config, home: RunFolder) -> Manifest | None:
    """The manifest of the run that this command resumes, or None if it starts a new one."""
    home.require_own_format()
    if config.trainer.resume_mode == "disable" or not home.checkpoint_steps():
        return None
    if stored := home.manifest():
        require_fit(stored, config, home)
        return stored
    raise DataError(f"{home.path} has checkpoints, but lacks its manifest.json or config.yaml. Restore it from a copy.")


@dataclass
class Inputs:
    config: Config
    home: RunFolder
    stored: Manifest | None
    models: dict[str, str]
    split: Split

    @classmethod
    def read(
        cls, config: Config, home: RunFolder, stored: Manifest | None, warm_start: Path | None, notify: Notify
    ) -> "Inputs":
        resumed = home if stored else None
        models = locate_models(config, resumed, warm_start)
        if origin := resumed or run_of(Path(models[POLICY])):
            config = origin.passed_on(config)
        if stored and config.actor_rollout_ref.model._dtype_is_auto:
            # `auto` may choose otherwise on this machine than where the run began.
            config = config.model_copy(deep=True)
            config.actor_rollout_ref.model.dtype = stored.settings[DTYPE]
        if stored and adapts_experts(home.checkpoint(home.checkpoint_steps()[-1]) / POLICY_FOLDER):
            config = config.model_copy(deep=True)
            config.actor_rollout_ref.model._adapts_experts = True
        weights = [models[key] for key in (POLICY, ADAPTER) if key in models]
        history = history_of([home.checkpoint(home.checkpoint_steps()[-1]), *weights] if stored else weights, resumed)
        return cls(config, home, stored, models, split_tasks(config, notify, history))

    @property
    def loadable(self) -> Config:
        return with_models(self.config, self.models)

    def fit_to_model(self, terminal: Terminal) -> ChatFormat:
        """Check the tasks against the flows and the chat format, drop overlong ones if asked, and return the format."""
        config, split, sources = self.loadable, self.split, by_source(self.config)
        unshown_tasks = [task for task in split.train if not is_demonstration(task)]
        if config.imitates and (
            unshown := [task for task in unshown_tasks if not sources[task.source].data.demonstrator]
        ):
            raise DataError(
                f"The task {unshown[0].id} is no demonstration. Give data.train_files a `messages` or `conversations` "
                "column, or the folder of a run, or set data.demonstrator."
            )
        check_flows(config, unshown_tasks + [task for task in split.val if can_roll_out(task, config)])
        chat = load_chat_format(self.models[POLICY], config, terminal.warn)
        terminal.say(f"Tool calls: {chat.describe()}.", "dim")
        split.train, split.val = (fitting_tasks(own, chat, config, terminal.warn) for own in (split.train, split.val))
        terminal.say("\n".join([f"{split.describe()}.", *split.notes]))
        return chat

    def user_code(self) -> UserCode:
        loss = self.config.actor_rollout_ref.actor.policy_loss.loss_mode
        algorithm = [(ESTIMATORS, self.config.algorithm.adv_estimator), (POLICY_LOSSES, loss)]
        code = UserCode(self.config, [*self.split.train, *self.split.val], algorithm)  # type: ignore[arg-type]
        code.add_tokenizer(Path(self.models[POLICY]))
        return code

    def manifest(self, code: UserCode, with_weights: bool = True) -> Manifest:
        weights = weight_fingerprints(self.models) if with_weights else {}
        manifest = Manifest.of(self.config, self.split, code.fingerprints(), weights)
        own = {key: Path(name) for key, name in self.models.items() if Path(name).is_relative_to(self.home.path)}
        return replace(manifest, copies={key: str(path.relative_to(self.home.path)) for key, path in own.items()})

    def changes(self, manifest: Manifest) -> Changes:
        if self.stored is None:
            return Changes()
        changes = self.stored.changes(manifest, self.config)
        if not self.stored.tasks:
            others = "data.train_files" in changes.settings or trained_on_other_tasks(self.home.path, self.split.train)
            return replace(changes, training_tasks=others)
        return changes
