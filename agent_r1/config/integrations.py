"""The back ends and trackers that settings can name. A new one is registered here, and nowhere else."""

from dataclasses import dataclass

ONLY_ON_VERL = (
    "verl.*",
    "*.fsdp_config.*",
    "*_micro_batch_size_per_gpu",
    "*.use_remove_padding",
    "trainer.ray_address",
)
ONLY_ON_OUR_VLLM = ("*.rollout.name", "*.rollout.tensor_model_parallel_size", "*.rollout.gpu_memory_utilization")
ONLY_ON_ANY_VLLM = ("*.rollout.server_args", "*.rollout.timeout", "*.rollout.seed_requests")
ONLY_ON_OUR_SAMPLER = ("*.rollout.cache_gb", "*.rollout.drafting")
ONLY_ON_TINKER = ("tinker.*",)
NOT_ON_TINKER = (
    "*.dtype",
    "*.model.lora_alpha",
    "*.model.train_only",
    "*.use_prefix_tree",
    "*.enable_gradient_checkpointing",
    "*.ppo_max_token_len_per_gpu",
    "trainer.n_gpus_per_node",
    "trainer.nnodes",
)
VERL_KEYS_OF_ITS_OWN_LOOP = tuple(
    f"verl.*.{ending}"
    for ending in (
        "optim.lr*",
        "*loss*",
        "clip_ratio*",
        "cliprange_value",
        "entropy_coeff",
        "ppo_epochs",
        "ppo_mini_batch_size",
        "agent.*",
        *("rollout.n", "rollout.top_[pk]", "val_kwargs.*", "checkpoint_engine.backend"),
    )
)


@dataclass(frozen=True, kw_only=True)
class BackendSpec:
    """What a back end can do, stated without importing it."""

    module: str
    """The setup module, which defines `check_config`, `check_machine` and `opened` as backends/local/setup.py does."""
    in_process: bool = False
    """Whether its learners run in the trainer's process, where its own sampler reads their weights."""
    samples_while_learning: bool = True
    takes_images: bool = True
    shards_checkpoints: bool = False
    """Whether checkpoints are sharded, and so fit only the number of ranks that wrote them."""
    service: str | None = None
    """The name of the service that it trains on, if not on `trainer.device`."""
    ignored_by_learners: tuple[str, ...] = ()
    ignored_by_sampler: tuple[str, ...] = ()
    """Patterns of the keys that its own sampler ignores, as the field above has those that its learners ignore."""


BACKENDS = {
    "local": BackendSpec(
        module="agent_r1.backends.local.setup",
        in_process=True,
        ignored_by_learners=(*ONLY_ON_VERL, *ONLY_ON_TINKER),
        ignored_by_sampler=(*ONLY_ON_OUR_VLLM, *ONLY_ON_ANY_VLLM),
    ),
    "verl": BackendSpec(
        module="agent_r1.backends.verl.setup",
        samples_while_learning=False,
        shards_checkpoints=True,
        ignored_by_learners=(*ONLY_ON_TINKER, *VERL_KEYS_OF_ITS_OWN_LOOP),
        ignored_by_sampler=(*ONLY_ON_OUR_SAMPLER, "*.rollout.server_args"),
    ),
    "tinker": BackendSpec(
        takes_images=False,
        module="agent_r1.backends.tinker.setup",
        service="Tinker",
        ignored_by_learners=(*ONLY_ON_VERL, *NOT_ON_TINKER),
        ignored_by_sampler=(*ONLY_ON_OUR_VLLM, *ONLY_ON_OUR_SAMPLER, *ONLY_ON_ANY_VLLM),
    ),
}
TRACKERS = {
    "tensorboard": "agent_r1.runs.trackers.libraries:TensorBoard",
    "swanlab": "agent_r1.runs.trackers.libraries:SwanLab",
    "wandb": "agent_r1.runs.trackers.libraries:WeightsAndBiases",
    "mlflow": "agent_r1.runs.trackers.libraries:MLflow",
}
"""The class of each tracker, by its library's package name. Each follows `libraries.Tracker`."""
