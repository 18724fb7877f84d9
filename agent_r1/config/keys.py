"""Settings as flat dotted keys: which exist, which are other names for one, and which a back end ignores."""

from collections.abc import Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache
from types import MappingProxyType
from typing import Any

from agent_r1.config import verl
from agent_r1.config.integrations import ONLY_ON_OUR_SAMPLER, ONLY_ON_OUR_VLLM
from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError

ALIASES = {
    "actor_rollout_ref.rollout.prompt_length": "data.max_prompt_length",
    "actor_rollout_ref.rollout.response_length": "data.max_response_length",
    "actor_rollout_ref.actor.grad_clip": "actor_rollout_ref.actor.optim.clip_grad",
    "critic.grad_clip": "critic.optim.clip_grad",
    "actor_rollout_ref.rollout.agent.default_agent_loop": "actor_rollout_ref.rollout.agent.default_agent_flow",
    "actor_rollout_ref.rollout.multi_turn.max_assistant_turns": "actor_rollout_ref.rollout.agent.max_steps",
    "trainer.max_critic_ckpt_to_keep": "trainer.max_actor_ckpt_to_keep",
    "rollout.user_workflow": "actor_rollout_ref.rollout.agent.default_agent_flow",
    "task_judge.judge_protocol": "actor_rollout_ref.rollout.agent.evaluator",
}
SHORT_NAMES = {name: f"actor_rollout_ref.{name}" for name in ("actor", "model", "rollout", "ref")}
SHORT_NAMES["agent"] = "actor_rollout_ref.rollout.agent"
USER_SECTIONS = (
    "algorithm.args.",
    "actor_rollout_ref.actor.policy_loss.args.",
    "actor_rollout_ref.rollout.agent.flow_args.",
    "custom_reward_function.reward_kwargs.",
)
OPEN_SECTIONS = (
    *USER_SECTIONS,
    "verl.",
    "data.apply_chat_template_kwargs.",
    "actor_rollout_ref.model.image_processor.",
    "actor_rollout_ref.rollout.agent.roles.",
)
VERL_SECTIONS_IN_USE = ("verl.actor_rollout_ref.", "verl.critic.", "verl.ray_kwargs.ray_init.")
IGNORED_BY_JOINED_SERVER = (*ONLY_ON_OUR_VLLM, *ONLY_ON_OUR_SAMPLER, "*.rollout.server_args", "*.rollout.dtype")
IGNORED_BY_ALL = ("*.rollout.trace.*", "*.agent.num_workers", "data.return_raw_chat", "trainer.validation_data_dir")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        flat.update(flatten(value, f"{key}.") if is_section(key, value) else {key: value})
    return flat


@cache
def default_settings() -> Mapping[str, Any]:
    return MappingProxyType(flatten(Config().model_dump(mode="json")))


def is_section(key: str, value: Any) -> bool:
    """Whether the value is a section to flatten. A user's dict that dotted keys would garble, as {2: 1}, is not."""
    if not isinstance(value, Mapping) or not is_users(key):
        return isinstance(value, Mapping)
    return type(value) is dict and bool(value) and all(type(name) is str and "." not in name for name in value)


def is_users(key: str) -> bool:
    """Whether the setting is named by a user or their recipe, and not by the schema."""
    own = in_full(key.split(".", 2)[-1] if key.startswith("task_sources.") else key)
    return own.removeprefix("reward.").startswith((*USER_SECTIONS, "recipe."))


def in_full(key: str) -> str:
    head, dot, rest = key.partition(".")
    return f"{SHORT_NAMES[head]}.{rest}" if dot and head in SHORT_NAMES and key not in ALIASES else key


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, leaf = key.split(".")
        node = tree
        for section in sections:
            if not isinstance(node.get(section), dict):
                node[section] = {}
            node = node[section]
        node[leaf] = value
    return tree


def canonical(flat: Mapping[str, Any], recipe_keys: set[str], source: str) -> dict[str, Any]:
    """Replace aliases, and refuse a key that does not exist."""
    known = default_settings().keys() | recipe_keys
    result: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for typed, value in verl.respell({in_full(key): value for key, value in flat.items()}, source).items():
        key = typed.removeprefix("reward.") if typed.startswith(verl.NESTED_IN_VERL) else ALIASES.get(typed, typed)
        if key not in known and not key.startswith(OPEN_SECTIONS):
            may_be_verls = typed.startswith(
                ("actor_rollout_ref.", "critic.", "reward.", "reward_model.", "ray_kwargs.")
            )
            hint = " For verl's other keys, see docs/migrating.md." if may_be_verls else ""
            raise ConfigError(f"Unknown key '{typed}' in {source}. Did you mean '{_nearest(typed, known)}'?{hint}")
        if key in result and result[key] != value:
            other = spellings[key] if typed == key else typed
            raise ConfigError(f"'{other}' is another name for '{key}', but {source} gives them different values.")
        result[key], spellings[key] = value, typed
    return result


def _nearest(key: str, known: set[str]) -> str:
    same_ending = sorted(candidate for candidate in known if candidate.endswith(f".{key}"))
    return same_ending[0] if same_ending else get_close_matches(key, [*known, *ALIASES], n=1, cutoff=0)[0]


def ignored_keys(config: Config) -> list[str]:
    """The keys that were set, and that the chosen back end has no use for."""
    spec, server = config.backend_spec, config.actor_rollout_ref.rollout.server
    by_sampler = {None: spec.ignored_by_sampler, "start": ONLY_ON_OUR_SAMPLER}.get(server, IGNORED_BY_JOINED_SERVER)
    patterns = (*spec.ignored_by_learners, *by_sampler, *IGNORED_BY_ALL)
    return [
        key
        for key in flatten(config.model_dump(exclude_unset=True))
        if any(fnmatchcase(key, pattern) for pattern in patterns)
        or (key.startswith("verl.") and not key.startswith(VERL_SECTIONS_IN_USE))
    ]
