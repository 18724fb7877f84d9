"""Checks on resuming a run whose settings, code or data have changed, and which checkpoints it then keeps."""

from agent_r1.algorithms.advantages import ESTIMATORS
from agent_r1.config.schema import Config, TrainerConfig
from agent_r1.errors import Notify, RunError
from agent_r1.runs.folder import START_OVER, RunFolder
from agent_r1.runs.manifest import Changes, Manifest
from agent_r1.runs.reward_scales import forget_scales
from agent_r1.runs.weights import TEACHER

ACCEPT = "trainer.resume_mode=accept_changes"


def require_fit(stored: Manifest, config: Config, home: RunFolder) -> None:
    if misfit := stored.misfit(config):
        raise RunError(f"{home.path} holds a run with {misfit}. {START_OVER}")


def require_same_start(changes: Changes, config: Config, home: RunFolder) -> None:
    """Refuse to resume if the starting weights have changed and the run still needs them.

    A checkpoint holds only what was trained, and the reference policy is the starting model itself.
    """
    has_critic = ESTIMATORS.get(config.algorithm.adv_estimator).critic is not None
    needs_start = config.actor_rollout_ref.model.lora_rank or config.needs_reference or has_critic
    if needs_start and (other := [key for key in changes.weights if key != TEACHER]):
        raise RunError(
            f"{other[0]} names other weights than the run in {home.path} began with, and it needs those. "
            f"Put them back, or set {other[0]} to the folder where they are now. {START_OVER}"
        )


def require_consent(changes: Changes, config: Config, home: RunFolder, is_finished: bool) -> None:
    if config.trainer.resume_mode == "accept_changes":
        return
    changed = f"Since the run in {home.path} was saved, this has changed: {changes}."
    if changes.needs_consent:
        raise RunError(f"{changed}\nTo go on with that run all the same, add {ACCEPT}. {START_OVER}")
    if changes and is_finished:
        raise RunError(
            f"{changed}\nThe run has all its steps, so its figures are not those of this command. To measure it anew, "
            f"add trainer.val_only=true. To train on, raise trainer.total_training_steps. {START_OVER}"
        )


def accept(
    home: RunFolder, stored: Manifest, now: Manifest, changes: Changes, keeping: TrainerConfig, say: Notify
) -> Manifest:
    """Accept the changes, and return the manifest with which the run resumes from its newest checkpoint."""
    step = home.checkpoint_steps()[-1]
    if changes.may_change_rewards:
        forget_scales(home, step)
    manifest = stored.continued_by(now, changes, step)
    manifest.kept = _protected_checkpoints(home, keeping, changes, manifest, say)
    return manifest


def _protected_checkpoints(
    home: RunFolder, keeping: TrainerConfig, changes: Changes, now: Manifest, say: Notify
) -> list[int]:
    """The steps of the checkpoints to exempt from pruning, such as those that only the earlier settings would keep."""
    earlier, steps = keeping_of(home), home.checkpoint_steps()
    kept, before, after = {*now.kept}, earlier.max_actor_ckpt_to_keep or -1, keeping.max_actor_ckpt_to_keep or -1
    if after > 0 and not 0 < before <= after:
        kept.update(steps)
    if now.measured_since > steps[-1] or earlier.best_metric != keeping.best_metric:
        kept.update(filter(None, [home.best_step(earlier.best_metric)]))
    if changes.needs_consent:
        kept.add(steps[-1])
    if added := sorted(kept - {*now.kept}):
        say(f"The checkpoints of step {', '.join(map(str, added))} stay until you delete them.")
    return sorted(kept)


def keeping_of(home: RunFolder) -> TrainerConfig:
    """The checkpoint retention settings that the run last trained with."""
    settings = home.settings()
    keep, best = settings["trainer.max_actor_ckpt_to_keep"], settings.get("trainer.best_metric")
    return TrainerConfig(max_actor_ckpt_to_keep=keep, best_metric=best)
