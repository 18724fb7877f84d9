"""Sampling tokens from logits by inverse CDF, each at its request's own random quantile."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from agent_r1.backends.protocols.sampler import SamplingParams
from agent_r1.engine.device import upload
from agent_r1.engine.logprobs import LOGITS_PER_CHUNK
from agent_r1.engine.request import Request

BLOCK = 128
"""The tokens per block of the vocabulary. The search finds the block first, so no running sum spans all of it."""
BELOW_ONE = 1 - 1e-12


class Draw(NamedTuple):
    row: int
    request: Request
    ahead: int = 0


def draw(
    draws: Sequence[Draw], logits_of: Callable[[torch.Tensor], torch.Tensor], vocabulary: int, device: torch.device
) -> list[tuple[int, float]]:
    """A token and its log-prob for each draw. Each row's logits are asked for once, and the host waits only once."""
    alike: dict[tuple[float, float, int], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place, (row, request, _) in enumerate(draws):
        alike[request.params.temperature, request.params.top_p, request.params.top_k][row].append(place)
    size, places, results = max(1, LOGITS_PER_CHUNK[device.type] // vocabulary), [], []
    for by_row in alike.values():
        rows = list(by_row)
        for chunk in (rows[start : start + size] for start in range(0, len(rows), size)):
            places += (own := [place for row in chunk for place in by_row[row]])
            sources = np.repeat(np.arange(len(chunk)), [len(by_row[row]) for row in chunk])
            quantiles = np.array([draws[place].request.quantile(draws[place].ahead) for place in own])
            logits, first = logits_of(upload(np.array(chunk), device)), draws[own[0]].request
            results.append(_drawn(logits, upload(sources, device), upload(quantiles, device), first))
    found = dict(zip(places, torch.cat(results).tolist() if results else [], strict=True))
    return [(int(found[place][0]), found[place][1]) for place in range(len(draws))]


def draw_each(logits: torch.Tensor, requests: Iterable[Request]) -> None:
    """Append a token to each request that goes on, drawn from its own row of `logits`."""
    draws = [Draw(row, request) for row, request in enumerate(requests) if request.finish_reason is None]
    for each, drawn in zip(draws, draw(draws, logits.__getitem__, logits.shape[1], logits.device), strict=True):
        each.request.append(*drawn)


def _drawn(logits: torch.Tensor, rows: torch.Tensor, quantiles: torch.Tensor, request: Request) -> torch.Tensor:
    """For each quantile, a token of its row and the token's log-prob."""
    params = request.params
    probs = (logits.float() if params.temperature in (0, 1) else logits.float() / params.temperature).softmax(-1)
    for token in request.never_sampled:
        probs[:, token], logits[:, token] = 0, -torch.inf
    tokens = _search(_truncated(probs, params), rows, quantiles) if params.temperature else logits.argmax(-1)[rows]
    return torch.stack([tokens.double(), probs[rows, tokens].log().double()], 1)


def _search(probs: torch.Tensor, rows: torch.Tensor, quantiles: torch.Tensor) -> torch.Tensor:
    vocabulary = probs.shape[1]
    if vocabulary % BLOCK:
        probs = torch.nn.functional.pad(probs, (0, -vocabulary % BLOCK))
    blocks = probs.view(len(probs), -1, BLOCK)
    block, within = _locate(blocks.sum(-1)[rows], quantiles)
    offset, _ = _locate(blocks[rows, block], within)
    return (block * BLOCK + offset).clamp_(max=vocabulary - 1)


def _locate(masses: torch.Tensor, quantiles: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """In each row, the mass into which its quantile falls, and the quantile within that mass."""
    ends = masses.cumsum(-1, dtype=torch.float64)
    points = quantiles[:, None] * ends[:, -1:]
    places = torch.searchsorted(ends, points, right=True).clamp_(max=masses.shape[1] - 1)
    within = 1 - (ends.gather(1, places) - points) / masses.gather(1, places)
    return places[:, 0], within[:, 0].clamp_(0, BELOW_ONE)


def _truncated(probs: torch.Tensor, params: SamplingParams) -> torch.Tensor:
    """The probabilities with zero for what top-k, and then top-p, leave out."""
    top_k = min(params.top_k, probs.shape[1]) if params.top_k > 0 else probs.shape[1]
    if top_k == probs.shape[1] and params.top_p == 1:
        return probs
    best, tokens = probs.topk(top_k)
    if params.top_p < 1:
        best.masked_fill_(best.cumsum(-1) - best >= params.top_p * best.sum(-1, keepdim=True), 0)
    return torch.zeros_like(probs).scatter_(1, tokens, best)
