"""A Triton kernel: each new token attends to the slots of its own path, wherever they lie in the pool."""

import torch
import triton
import triton.language as tl

from agent_r1.engine.attention import Scoring

KEYS_PER_TURN = 64
BYTES_PER_TURN = {2: 2**15, 4: 2**14}
"""The most bytes of keys per loop turn, by dtype size. Wide heads take fewer keys, to fit the shared memory."""
MIN_TILE = 16
"""The smallest matrix side that `tl.dot` takes."""


@triton.jit
def _kernel(  # type: ignore[no-untyped-def]  # Triton reads annotations as code.
    query,
    keys,
    values,
    paths,
    starts,
    positions,
    output,
    scale,
    capacity,
    sinks,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    TURN: tl.constexpr,
):
    # One program per token and key head. It serves all the query heads that share that key head.
    token, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    path, length = paths + tl.load(starts + token), (tl.load(positions + token) + 1).to(tl.int32)
    member, key_at, value_at = tl.arange(0, GROUP_TILE), tl.arange(0, KEY_TILE), tl.arange(0, VALUE_TILE)
    heads = ((token * tl.num_programs(1) + key_head) * GROUP + member)[:, None]
    is_head, is_key, is_value = (member < GROUP)[:, None], (key_at < KEY_SIZE)[None], (value_at < VALUE_SIZE)[None]
    queries = tl.load(query + heads * KEY_SIZE + key_at[None], mask=is_head & is_key, other=0.0)

    peak = tl.full((GROUP_TILE,), float("-inf"), tl.float32)
    mass = tl.zeros((GROUP_TILE,), tl.float32)
    total = tl.zeros((GROUP_TILE, VALUE_TILE), tl.float32)
    if sinks is not None:
        peak = tl.load(sinks + key_head * GROUP + member, mask=member < GROUP, other=0.0).to(tl.float32)
        mass += 1.0
    if WINDOW is not None:
        path += tl.maximum(length - WINDOW, 0)
        length = tl.minimum(length, WINDOW)
    for first in range(0, length, TURN):
        steps = first + tl.arange(0, TURN)
        on_path = steps < length
        rows = (key_head * capacity + tl.load(path + steps, mask=on_path, other=0))[:, None]
        key = tl.load(keys + rows * KEY_SIZE + key_at[None], mask=on_path[:, None] & is_key, other=0.0)
        value = tl.load(values + rows * VALUE_SIZE + value_at[None], mask=on_path[:, None] & is_value, other=0.0)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
        if CAP is not None:
            scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)  # tanh
        scores = tl.where(on_path[None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        mass = mass * fade + tl.sum(weights, 1)
        total = total * fade[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        peak = new_peak
    result = (total / mass[:, None]).to(output.dtype.element_ty)
    tl.store(output + heads * VALUE_SIZE + value_at[None], result, mask=is_head & is_value)


def attend_paths(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    paths: torch.Tensor,
    starts: torch.Tensor,
    positions: torch.Tensor,
    scoring: Scoring,
) -> torch.Tensor:
    """Attention in which token i sees the slots `paths[starts[i] : starts[i] + positions[i] + 1]`, within any window.

    `query` is shaped (heads, tokens, size), `keys` and `values` (key heads, slots, size), the result (tokens, heads,
    size).
    """
    query = query.transpose(0, 1).to(keys.dtype).contiguous()
    (tokens, heads, key_size), (key_heads, capacity, value_size) = query.shape, values.shape
    output = query.new_empty(tokens, heads, value_size)
    scale, window, cap, sinks = scoring
    settings = launch_settings(heads // key_heads, key_size, value_size, keys.dtype)
    _kernel[tokens, key_heads](
        query, keys, values, paths, starts, positions, output, scale, capacity, sinks, window, cap or None, **settings
    )
    return output


def launch_settings(group: int, key_size: int, value_size: int, dtype: torch.dtype) -> dict[str, int]:
    """The kernel's sizes. In float32, which is all that a T4 has, they fit its 64 KiB of shared memory."""
    sizes = {"GROUP": group, "KEY_SIZE": key_size, "VALUE_SIZE": value_size}
    tiles = {"GROUP_TILE": _tile(group), "KEY_TILE": _tile(key_size), "VALUE_TILE": _tile(value_size)}
    turn = min(KEYS_PER_TURN, BYTES_PER_TURN[dtype.itemsize] // (tiles["KEY_TILE"] * dtype.itemsize))
    return sizes | tiles | {"TURN": max(MIN_TILE, turn)}


def _tile(size: int) -> int:
    return max(MIN_TILE, triton.next_power_of_2(size))
