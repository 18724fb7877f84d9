"""Checks that need no model weights, so that a mistake shows within seconds."""

from functools import cache
from pathlib import Path

from jinja2 import TemplateError

from agent_r1.algorithms.advantages import ESTIMATORS
from agent_r1.algorithms.losses import POLICY_LOSSES
from agent_r1.backends import choice
from agent_r1.chat.format import ChatFormat
from agent_r1.config.schema import Config
from agent_r1.config.task_sources import by_source
from agent_r1.content import marked, shows_images
from agent_r1.data.demonstrations import is_demonstration
from agent_r1.data.task_choice import ORDERS
from agent_r1.episodes.agent_checks import check_agent
from agent_r1.episodes.scoring import Scorers
from agent_r1.errors import ConfigError, DataError, Notify
from agent_r1.images import ImageError
from agent_r1.runs.trackers import installed_trackers
from agent_r1.trajectory import Task

TEMPLATE_SLACK_TOKENS = 4


def check_config(config: Config, notify: Notify) -> Scorers:
    scorers = check_agent(config)
    _check_algorithm(config, notify)
    if config.data.task_order:
        ORDERS.resolve(config.data.task_order)
        if config.imitates:
            raise ConfigError("data.task_order goes by how rollouts went, and algorithm=sft has none. Remove it.")
    choice.check_config(config, notify)
    installed_trackers(config, notify)
    return scorers


def check_files(config: Config) -> None:
    """Notice a missing file without reading any."""
    for own in by_source(config).values():
        reader, model = own.task_reader, own.actor_rollout_ref.model
        named = {"data.train_files": own.data.train_files, "data.val_files": own.data.val_files}
        if reader.section == "dataset_file":
            named |= {
                f"task_reader.dataset_file.{split}.file_path": getattr(reader.dataset_file, split).file_path
                for split in ("training", "validation")
            }
        models = {"model.path": model.path, "model.lora_adapter_path": model.lora_adapter_path}
        models |= {"critic.model.path": own.critic.model.path, "teacher.model.path": own.teacher.model.path}
        # Any other may be a name on the hub.
        named |= {key: [path] for key, path in models.items() if path and (path[0] in "/.~" or path.count("/") > 1)}
        for key, paths in named.items():
            if missing := [path for path in paths if not Path(path).expanduser().exists()]:
                raise DataError(f"{missing[0]} does not exist. Check {key}.")


def _check_algorithm(config: Config, notify: Notify) -> None:
    name = config.algorithm.adv_estimator
    estimator = ESTIMATORS.get(name)
    actor = config.actor_rollout_ref.actor
    POLICY_LOSSES.get(actor.policy_loss.loss_mode)
    if estimator.needs_group and config.actor_rollout_ref.rollout.n < 2:
        raise ConfigError(
            f"{name} compares the rollouts of a task with each other, so rollout.n=1 would teach nothing. "
            "Set actor_rollout_ref.rollout.n to 2 or more, or choose an algorithm with a critic (ppo, steppo)."
        )
    if config.algorithm.filter_groups.enable and (
        not estimator.needs_group or estimator.critic or config.teacher.model.path
    ):
        raise ConfigError(
            "algorithm.filter_groups.enable is for estimators that compare a task's rollouts, without a teacher. "
            "Remove it, or choose grpo, gspo, rloo or gigpo."
        )
    ranks_groups = any(own.actor_rollout_ref.rollout.agent.group_reward for own in by_source(config).values())
    if ranks_groups and config.actor_rollout_ref.rollout.n < 2 and not config.imitates:
        raise ConfigError(
            "agent.group_reward compares a task's rollouts. Set actor_rollout_ref.rollout.n to 2 or more."
        )
    if config.trainer.max_staleness and (config.imitates or config.algorithm.filter_groups.enable):
        raise ConfigError("trainer.max_staleness works with neither algorithm=sft nor filter_groups. Set it to 0.")
    rollout = config.actor_rollout_ref.rollout
    if config.trainer.max_staleness and not (config.backend_spec.samples_while_learning or rollout.server):
        raise ConfigError(
            f"{config.backend}'s replicas share the learners' GPUs, so they cannot work at once. Give the sampler GPUs "
            "of its own with actor_rollout_ref.rollout.server=start, or set trainer.max_staleness=0."
        )
    if rollout.dtype == "int8" and not (config.sampler_shares_weights and config.trainer.device == "cpu"):
        raise ConfigError("actor_rollout_ref.rollout.dtype=int8 is for the built-in sampler on a CPU. Set bfloat16.")
    model = config.actor_rollout_ref.model
    if model.quantization and not (model.lora_rank and config.sampler_shares_weights):
        raise ConfigError(
            "actor_rollout_ref.model.quantization is for LoRA on the local back end, with its own sampler. Set "
            "actor_rollout_ref.model.lora_rank, backend=local and actor_rollout_ref.rollout.server=null, or remove it."
        )
    if model.train_vision and model.lora_rank and not config.sampler_shares_weights:
        raise ConfigError(
            "Only the built-in sampler takes adapters on vision weights. Remove actor_rollout_ref.model.train_vision "
            "or lora_rank."
        )
    if name == "none" and not config.teacher.model.path:
        raise ConfigError(
            "Distillation needs a teacher. Set teacher.model.path to a model with the policy's tokenizer."
        )
    if config.imitates and (config.teacher.model.path or config.algorithm.rollout_correction.rollout_is):
        raise ConfigError("Demonstrations are not sampled. Remove teacher.model.path and algorithm.rollout_correction.")
    if estimator.critic and config.critic.enable is False:
        raise ConfigError(f"The estimator {name} needs a critic. Remove critic.enable=false, or choose another.")
    if not estimator.critic and (config.critic.enable or config.trainer.critic_warmup):
        notify(f"The estimator {name} has no critic, so critic.enable and trainer.critic_warmup are ignored.")
    if actor.entropy_target and not actor.entropy_coeff:
        notify("actor.entropy_target is ignored while actor.entropy_coeff is 0.")
    _check_mini_batches(config, notify)


def _check_mini_batches(config: Config, notify: Notify) -> None:
    actor = config.actor_rollout_ref.actor
    size = actor.ppo_mini_batch_size
    one_step = config.actor_rollout_ref.rollout.agent.sends_only_the_prompt()
    if (
        size
        and config.algorithm._name_is_implied
        and not one_step
        and "ppo_mini_batch_unit" not in actor.model_fields_set
    ):
        notify(
            f"ppo_mini_batch_size={size} counts whole tasks. To count steps, as Agent-R1 does, "
            "set actor_rollout_ref.actor.ppo_mini_batch_unit=steps."
        )
    split = size and (size < config.data.train_batch_size or actor.ppo_mini_batch_unit == "steps")
    if actor.policy_loss.loss_mode == "reinforce" and (
        split or actor.ppo_epochs > 1 or (not size and actor.ppo_mini_batches > 1)
    ):
        raise ConfigError(
            "The reinforce loss has no importance ratio, so it allows one update per batch. Set "
            "actor_rollout_ref.actor.ppo_epochs=1 and ppo_mini_batch_size=null, or policy_loss.loss_mode=vanilla."
        )


def fitting_tasks(tasks: list[Task], chat: ChatFormat, config: Config, notify: Notify) -> list[Task]:
    """The tasks whose prompts are within the length limit. A longer one is an error, unless the config drops it."""
    return [
        task
        for name, own in by_source(config).items()
        for task in _fitting([task for task in tasks if task.source == name], chat, own, notify)
    ]


def _fitting(tasks: list[Task], chat: ChatFormat, config: Config, notify: Notify) -> list[Task]:
    limit = chat.prompt_limit(config.data.max_prompt_length)

    @cache
    def template_tokens(roles: tuple[str, ...]) -> int:
        return len(chat.encode(chat.render([{"role": role, "content": ""} for role in roles])))

    def length_or_bound(task: Task) -> int:
        if shows_images(task.messages):
            messages, images = marked(task.messages)
            return len(chat.model_input(chat.render(messages, images=images), images))
        # A token holds at least a byte, so most prompts are cleared without tokenizing them.
        bound = template_tokens(tuple(message["role"] for message in task.messages))
        bound += sum(len(str(message["content"]).encode()) + TEMPLATE_SLACK_TOKENS for message in task.messages)
        return bound if bound <= limit else len(chat.encode(chat.render(task.messages)))

    kept = []
    for task in tasks:
        flow = task.get("agent_name") or config.actor_rollout_ref.rollout.agent.default_agent_flow
        if not task.messages and config.actor_rollout_ref.rollout.agent.sends_only_the_prompt(flow):
            raise DataError(
                f"The task {task.id} has no prompt, which is all that the flow {flow} sends. Give it one, or set "
                "actor_rollout_ref.rollout.agent.default_agent_flow to a flow that words its tasks."
            )
        if is_demonstration(task) or not task.messages:
            kept.append(task)
            continue
        try:
            length = length_or_bound(task)
        except TemplateError as error:
            raise DataError(
                f"The model's chat template refuses the messages of task {task.id}: {error}. "
                "Change their roles (for a recipe, its prompt style), or choose another model."
            ) from error
        except ImageError as error:
            raise DataError(f"In the task {task.id}, {error}") from error
        if length <= limit:
            kept.append(task)
        elif not config.data.filter_overlong_prompts:
            raise DataError(
                f"The prompt of task {task.id} has {length} tokens, over the limit of {limit}. "
                "Raise data.max_prompt_length, or drop such tasks with data.filter_overlong_prompts=true."
            )
    if tasks and not kept:
        raise DataError(f"All {len(tasks)} prompts have over {limit} tokens. Raise data.max_prompt_length.")
    if len(kept) < len(tasks):
        notify(f"Dropped {len(tasks) - len(kept)} of {len(tasks)} tasks whose prompts have over {limit} tokens.")
    return kept
