"""The settings under `algorithm`. docs/configuration.md says what each does."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat
from pydantic import PositiveInt as Count

from agent_r1.config.fields import Operational, Section, Share, UserSection

KLType = Literal["kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3"]


class KLControlConfig(Section):
    kl_coef: NonNegativeFloat = 0.001


class GiGPOConfig(Section):
    step_advantage_w: NonNegativeFloat = 1.0
    mode: Literal["mean_std_norm", "mean_norm"] = "mean_std_norm"
    enable_similarity: bool = False
    similarity_thresh: Annotated[float, Field(gt=0, lt=1)] = 0.95


class GraphGPOConfig(Section):
    decay: Annotated[float, Field(gt=0, lt=1)] = 0.1
    step_advantage_w: NonNegativeFloat = 1.0


class RolloutCorrectionConfig(Section):
    rollout_is: Literal["token", "sequence"] | None = None
    rollout_is_threshold: Annotated[float, Field(ge=1)] = 2.0


class FilterGroupsConfig(Section):
    enable: bool = False
    metric: Literal["advantage", "acc"] = "advantage"
    max_num_gen_batches: Count = 3


class AlgorithmConfig(Section):
    name: Operational[str] = "grpo"
    adv_estimator: str = "grpo"
    gamma: Share = 1.0
    lam: Share = 1.0
    norm_adv_by_std_in_grpo: bool = True
    use_kl_in_reward: bool = False
    kl_penalty: KLType = "kl"
    kl_ctrl: KLControlConfig = KLControlConfig()
    gigpo: GiGPOConfig = GiGPOConfig()
    graphgpo: GraphGPOConfig = GraphGPOConfig()
    overlong_buffer: Share = 0.0
    filter_groups: FilterGroupsConfig = FilterGroupsConfig()
    rollout_correction: RolloutCorrectionConfig = RolloutCorrectionConfig()
    args: UserSection = {}
    _name_is_implied: bool = False
    """Whether the name was inferred, because the command gave only an estimator, as verl's do."""
