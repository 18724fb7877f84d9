"""The settings of the optimizer and of the policy's update."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat
from pydantic import PositiveInt as Count

from agent_r1.config.algorithms import KLType
from agent_r1.config.fields import Operational, Section, Share, UserSection

AggMode = Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]


class OptimConfig(Section):
    lr: NonNegativeFloat = 1e-6
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.01
    clip_grad: PositiveFloat = 1.0
    lr_warmup_steps: NonNegativeInt = 0
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "constant"
    min_lr_ratio: Share = 0.0


class CriticOptimConfig(OptimConfig):
    lr: NonNegativeFloat = 1e-5


class FSDPConfig(Section):
    param_offload: bool = False
    optimizer_offload: bool = False


class PolicyLossConfig(Section):
    loss_mode: str = "vanilla"
    args: UserSection = {}


class ActorConfig(Section):
    optim: OptimConfig = OptimConfig()
    policy_loss: PolicyLossConfig = PolicyLossConfig()
    loss_agg_mode: AggMode = "token-mean"
    loss_scale_factor: PositiveFloat | None = None
    clip_ratio_low: NonNegativeFloat | None = None
    clip_ratio_high: NonNegativeFloat | None = None
    clip_ratio_c: Annotated[float, Field(gt=1)] = 3.0
    entropy_coeff: NonNegativeFloat = 0.0
    entropy_target: PositiveFloat | None = None
    use_kl_loss: bool = False
    kl_loss_coef: NonNegativeFloat = 0.001
    kl_loss_type: KLType = "low_var_kl"
    ppo_epochs: Count = 1
    ppo_mini_batch_size: Count | None = None
    ppo_mini_batches: Count = 1
    ppo_mini_batch_unit: Literal["tasks", "steps"] = "tasks"
    ppo_max_token_len_per_gpu: Operational[Count] = 1024
    ppo_micro_batch_size_per_gpu: Operational[Count | None] = None
    fsdp_config: Operational[FSDPConfig] = FSDPConfig()
