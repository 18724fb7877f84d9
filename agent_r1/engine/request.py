"""A reply in the making, and how its next token is drawn."""

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch

from agent_r1.backends.protocols.sampler import FinishReason, Sample, SamplingParams
from agent_r1.engine.logprobs import LOGITS_PER_CHUNK
from agent_r1.errors import RunError


@dataclass(eq=False)
class Request:
    tokens: list[int]
    params: SamplingParams
    eos_ids: Collection[int]
    decode: Callable[[list[int]], str]
    logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + self.params.max_tokens
        # A generator per request: what a request samples does not depend on who shares its batch.
        self.random = random.Random(self.params.seed)

    def append(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in self.eos_ids or self._met_stop_string():
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_length:
            self.finish_reason = "length"

    def _met_stop_string(self) -> bool:
        if not self.params.stop:
            return False
        # A token holds at least a byte; one more token keeps the leading space that some decoders drop.
        window = max(len(stop.encode()) for stop in self.params.stop) + 1
        tail = self.decode(self.tokens[max(self.prompt_length, len(self.tokens) - window) :])
        return any(stop in tail for stop in self.params.stop)

    def result(self) -> Sample:
        assert self.finish_reason is not None
        return Sample(self.tokens[self.prompt_length :], self.logprobs, self.finish_reason)


def draw(logits: torch.Tensor, groups: Sequence[Sequence[Request]]) -> None:
    """Append a token to each request of `groups[i]`, drawn from `logits[i]`. All share temperature, top-p and top-k."""
    params = groups[0][0].params
    log_p = (logits.float() / (params.temperature or 1.0)).log_softmax(-1)
    width = max(map(len, groups))
    if params.temperature == 0:
        tokens = log_p.argmax(-1, keepdim=True).expand(-1, width)
    else:
        quantiles = [[request.random.random() for request in group] + [0.0] * (width - len(group)) for group in groups]
        cumulative = _truncate(log_p.exp(), params).cumsum(-1, dtype=torch.float64)
        points = torch.tensor(quantiles, dtype=torch.float64, device=logits.device) * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, points, right=True).clamp_(max=log_p.shape[1] - 1)
    logprobs = log_p.gather(1, tokens)
    if logprobs.isnan().any():
        raise RunError("The model gave NaN logits. Check its weights, or set actor_rollout_ref.model.dtype=float32.")
    for group, group_tokens, group_logprobs in zip(groups, tokens.tolist(), logprobs.tolist(), strict=True):
        for request, token, logprob in zip(group, group_tokens, group_logprobs, strict=False):
            request.append(token, logprob)


def draw_each(logits: torch.Tensor, requests: Sequence[Request]) -> None:
    """Append a token to each request that goes on, drawn from its own row of `logits`."""
    alike: dict[tuple[float, float, int], list[int]] = defaultdict(list)
    for row, request in enumerate(requests):
        if request.finish_reason is None:
            alike[request.params.temperature, request.params.top_p, request.params.top_k].append(row)
    size = max(1, LOGITS_PER_CHUNK[logits.device.type] // logits.shape[1])
    for rows in alike.values():
        for chunk in (rows[start : start + size] for start in range(0, len(rows), size)):
            draw(logits[chunk], [[requests[row]] for row in chunk])


def _truncate(probs: torch.Tensor, params: SamplingParams) -> torch.Tensor:
    """Zero what top-k, and then top-p, leave out."""
    top_k = min(params.top_k, probs.shape[1]) if params.top_k > 0 else probs.shape[1]
    if top_k == probs.shape[1] and params.top_p == 1:
        return probs
    best, tokens = probs.topk(top_k)
    if params.top_p < 1:
        best[best.cumsum(-1) - best >= params.top_p * best.sum(-1, keepdim=True)] = 0
    return torch.zeros_like(probs).scatter_(1, tokens, best)
