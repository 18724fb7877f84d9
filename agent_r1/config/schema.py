"""Every setting, with its type, range, default and effect. docs/configuration.md says what each does."""

import os
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from pydantic import PositiveInt as Count

from agent_r1.config.actor import ActorConfig, CriticOptimConfig, FSDPConfig
from agent_r1.config.algorithms import AlgorithmConfig
from agent_r1.config.fields import (
    Limit,
    Names,
    Operational,
    Section,
    Share,
    TrainingOnly,
    UserSection,
    ValidationOnly,
    as_list,
)
from agent_r1.config.integrations import BACKENDS, TRACKERS, BackendSpec
from agent_r1.config.task_reader import TaskReaderConfig
from agent_r1.config.tinker import TinkerConfig
from agent_r1.config.urls import is_base_url

StopString = Annotated[str, Field(min_length=1), AfterValidator(lambda text: text.replace("\\n", "\n"))]
if TYPE_CHECKING:
    Logger = str
    BackendName = str
else:
    Logger, BackendName = Literal["console", *TRACKERS], Literal[*BACKENDS]


class DataConfig(Section):
    train_files: TrainingOnly[Names] = []
    val_files: ValidationOnly[Names] = []
    train_batch_size: TrainingOnly[Count] = 16
    val_max_samples: ValidationOnly[Limit] = -1
    shuffle: TrainingOnly[bool] = True
    task_order: TrainingOnly[str | None] = None
    max_prompt_length: Count = 512
    max_response_length: Count = 512
    filter_overlong_prompts: bool = False
    truncation: Literal["error"] = "error"
    apply_chat_template_kwargs: dict[str, Any] = {}
    fetch_images: Operational[bool] = False
    raw_columns: Operational[Names] = []
    prepare_row: str | None = None
    default_rows: str | None = None
    demonstrator: TrainingOnly[str | None] = None
    return_raw_chat: Operational[bool] = True

    def longest_row(self, context_length: int | None) -> int:
        """The most tokens that a prompt and its reply may have, in a model with this context."""
        wanted = self.max_prompt_length + self.max_response_length
        return min(wanted, context_length or wanted)


class ModelConfig(Section):
    path: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    dtype: Literal["float32", "bfloat16"] = "float32"
    custom_chat_template: str | None = None
    tool_format: Literal["auto", "hermes"] = "auto"
    trust_remote_code: Operational[bool] = False
    lora_adapter_path: str | None = None
    lora_rank: NonNegativeInt = 0
    lora_alpha: PositiveFloat = 32
    target_modules: str | list[str] = "all-linear"
    train_only: Names = []
    train_vision: bool = False
    image_processor: dict[str, Any] = {}
    image_cache_gb: Operational[PositiveFloat] = 1.0
    quantization: Literal["nf4"] | None = None
    enable_gradient_checkpointing: Operational[bool] = False
    use_prefix_tree: Operational[bool] = True
    use_remove_padding: Operational[bool] = True
    _dtype_is_auto: bool = False
    _inherits_tool_format: bool = False
    _adapts_experts: bool = False


class RoleConfig(Section):
    train: bool = True
    base_url: str | None = None
    model: str | None = None
    api_key_env: Operational[str] = "OPENAI_API_KEY"


class EpisodeConfig(Section):
    default_agent_flow: str = "single_step_agent"
    evaluator: str | None = None
    group_reward: TrainingOnly[str | None] = None
    roles: dict[str, RoleConfig] = {}
    agent_flow_config_path: str | None = None
    flow_args: UserSection = {}
    max_steps: Count = 10
    max_concurrency: Operational[Count] = 512
    episode_timeout: Operational[PositiveFloat | None] = None
    isolation: Operational[Literal["auto", "thread", "process", "cluster"]] = "auto"
    max_processes: Operational[Count] = 128
    process_timeout: Operational[PositiveFloat] = 300.0
    process_memory_gb: Operational[PositiveFloat] = 4.0
    policy_errors: Names = []
    policy_error_reward: float | None = None
    num_workers: Operational[Count] = 8

    def sends_only_the_prompt(self, flow: str | None = None) -> bool:
        return (flow or self.default_agent_flow) in ("single_step_agent", "single_turn_agent")


class ValidationSamplingConfig(Section):
    n: Count = 1
    temperature: NonNegativeFloat = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Limit = -1


class TraceConfig(Section):
    backend: str | None = None
    token2text: bool = False
    max_samples_per_step_per_worker: int | None = None


def _start_or_url(text: str) -> str:
    if text != "start" and not is_base_url(text):
        raise ValueError("write `start`, or a URL like http://127.0.0.1:8000 with no password in it")
    return text.rstrip("/").removesuffix("/v1")


class RolloutConfig(Section):
    n: TrainingOnly[Count] = 8
    temperature: TrainingOnly[PositiveFloat] = 1.0
    top_p: TrainingOnly[Annotated[float, Field(gt=0, le=1)]] = 1.0
    top_k: TrainingOnly[Limit] = -1
    stop: Annotated[list[StopString], BeforeValidator(as_list)] = []
    cache_gb: Operational[PositiveFloat] = 1.0
    drafting: Operational[bool] = True
    dtype: Literal["bfloat16", "int8"] | None = None
    val_kwargs: ValidationOnly[ValidationSamplingConfig] = ValidationSamplingConfig()
    agent: EpisodeConfig = EpisodeConfig()
    name: Operational[str] = "vllm"
    server: Operational[Annotated[str, AfterValidator(_start_or_url)] | None] = None
    seed_requests: Operational[bool | None] = None
    server_args: Operational[Names] = []
    timeout: Operational[PositiveFloat] = 600.0
    tensor_model_parallel_size: Operational[Count] = 1
    gpu_memory_utilization: Operational[Share] = 0.5
    log_prob_micro_batch_size_per_gpu: Operational[Count | None] = None
    trace: Operational[TraceConfig] = TraceConfig()


class ReferenceConfig(Section):
    log_prob_micro_batch_size_per_gpu: Count | None = None
    fsdp_config: FSDPConfig = FSDPConfig()


class ActorRolloutRefConfig(Section):
    model: ModelConfig = ModelConfig()
    actor: TrainingOnly[ActorConfig] = ActorConfig()
    rollout: RolloutConfig = RolloutConfig()
    ref: Operational[ReferenceConfig] = ReferenceConfig()


class CriticModelConfig(Section):
    path: str | None = None
    enable_gradient_checkpointing: Operational[bool | None] = None
    use_remove_padding: Operational[bool] = True
    fsdp_config: Operational[FSDPConfig] = FSDPConfig()


class CriticConfig(Section):
    enable: Operational[bool | None] = None
    model: CriticModelConfig = CriticModelConfig()
    optim: CriticOptimConfig = CriticOptimConfig()
    cliprange_value: PositiveFloat = 0.5
    ppo_micro_batch_size_per_gpu: Operational[Count | None] = None


class TeacherModelConfig(Section):
    path: str | None = None


class TeacherConfig(Section):
    model: TeacherModelConfig = TeacherModelConfig()
    coef: PositiveFloat = 1.0


class RewardModelConfig(Section):
    enable: Literal[False] = False


class RewardFunctionConfig(Section):
    path: str | None = None
    name: str = "compute_score"
    reward_kwargs: UserSection = {}


class TrainerConfig(Section):
    project_name: str | None = None
    experiment_name: str | None = None
    default_local_dir: str | None = None
    device: Literal["cpu", "cuda"] = "cpu"
    seed: TrainingOnly[NonNegativeInt] = 0
    total_epochs: Count = 1
    total_training_steps: Count | None = None
    critic_warmup: TrainingOnly[NonNegativeInt] = 0
    max_staleness: TrainingOnly[Annotated[int, Field(ge=0, le=16)]] = 0
    val_before_train: bool = True
    val_only: bool = False
    test_freq: Limit = 25
    save_freq: Limit = 25
    save_minutes: PositiveFloat | None = 30.0
    max_actor_ckpt_to_keep: Limit | None = 2
    best_metric: str | None = "val-core/*"
    warm_start: TrainingOnly[bool] = False
    resume_mode: Literal["auto", "accept_changes", "disable"] = "auto"
    max_failed_share: Share = 0.25
    check_memory: bool = True
    logger: Annotated[list[Logger], BeforeValidator(as_list)] = ["console"]
    n_gpus_per_node: NonNegativeInt = 1
    nnodes: Count = 1
    ray_address: str | None = None
    validation_data_dir: str | None = None

    @property
    def ranks(self) -> int:
        return self.nnodes * self.n_gpus_per_node

    @property
    def cluster_address(self) -> str | None:
        """The address of the Ray cluster to join, or None to start one."""
        address = self.ray_address or os.environ.get("RAY_ADDRESS")
        return None if address == "local" else address


class TaskSourceConfig(Section):
    """The settings of one task source: its weight, and the keys that are listed in task_sources.py."""

    model_config = ConfigDict(extra="allow")
    weight: TrainingOnly[PositiveFloat] = 1.0


class Config(Section):
    """All the settings of a run, as `load_config` returns them."""

    recipe: UserSection = {}
    """The recipe's `name`, and the settings that its base.yaml declares."""
    profile: Operational[str] = "cpu"
    backend: BackendName = "local"
    imports: Operational[Names] = []
    algorithm: TrainingOnly[AlgorithmConfig] = AlgorithmConfig()
    data: DataConfig = DataConfig()
    task_reader: TaskReaderConfig = TaskReaderConfig()
    task_sources: dict[str, TaskSourceConfig] = {}
    actor_rollout_ref: ActorRolloutRefConfig = ActorRolloutRefConfig()
    critic: TrainingOnly[CriticConfig] = CriticConfig()
    teacher: TrainingOnly[TeacherConfig] = TeacherConfig()
    reward_model: RewardModelConfig = RewardModelConfig()
    custom_reward_function: RewardFunctionConfig = RewardFunctionConfig()
    trainer: Operational[TrainerConfig] = TrainerConfig()
    verl: Operational[dict[str, Any]] = {}
    tinker: Operational[TinkerConfig] = TinkerConfig()
    _from_environment: dict[str, str] = {}
    """By key, the ${...} that gave a secret, as it was typed."""
    _secrets: set[str] = set()

    @property
    def backend_spec(self) -> BackendSpec:
        return BACKENDS[self.backend]

    @property
    def sampler_shares_weights(self) -> bool:
        """Whether the sampler reads the learner's own weights, in this process."""
        return self.backend_spec.in_process and self.actor_rollout_ref.rollout.server is None

    @property
    def imitates(self) -> bool:
        return self.algorithm.adv_estimator == "imitation"

    @property
    def runs_without_reward(self) -> bool:
        """Whether the run has no reward function or evaluator, and learns from SFT, a teacher or a group reward."""
        agent = self.actor_rollout_ref.rollout.agent
        has_none = not (self.custom_reward_function.path or agent.evaluator)
        return has_none and (self.algorithm.adv_estimator in ("imitation", "none") or bool(agent.group_reward))

    @property
    def needs_reference(self) -> bool:
        return self.algorithm.use_kl_in_reward or self.actor_rollout_ref.actor.use_kl_loss
