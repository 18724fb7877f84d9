import os
import subprocess
import sys

import numpy as np
import pytest

from agent_r1.engine import drafter, engines, path_table
from tests.helpers.engine import assert_plain_logprobs, make_sampler, sample_all
from tests.helpers.families import FAMILIES
from tests.helpers.support import ROOT

SHARED_MEMORY = {75: 65_536, 90: 232_448}
"""The most that a kernel may take on a T4 and on an H100."""
COMPILE = """
import sys, torch, triton
from triton.backends.compiler import GPUTarget
from agent_r1.engine.path_attention import _kernel, launch_settings

for dtype, name in ((torch.float32, "fp32"), (torch.bfloat16, "bf16")):
    for size in (64, 128, 256):
        if name == "bf16" and int(sys.argv[1]) < 80:
            continue
        constants = launch_settings(7, size, size, dtype) | {"WINDOW": 512, "CAP": 30.0}
        pointers = dict.fromkeys(("query", "keys", "values", "output", "sinks"), f"*{name}")
        pointers |= {"paths": "*i32", "starts": "*i64", "positions": "*i64"}
        types = pointers | {"scale": "fp32", "capacity": "i32"} | dict.fromkeys(constants, "constexpr")
        aligned = {(_kernel.arg_names.index(each),): [["tt.divisibility", 16]] for each in pointers}
        signature = {each: types[each] for each in _kernel.arg_names}
        source = triton.compiler.ASTSource(_kernel, signature, constants, aligned)
        print(triton.compile(source, GPUTarget("cuda", int(sys.argv[1]), 32)).metadata.shared)
"""


@pytest.mark.parametrize("name", ["Qwen2.5", "Gemma 2", "gpt-oss"])
def test_two_turns_with_drafts_and_a_growing_table_sample_as_plain_transformers(name, gpu, monkeypatch):
    from agent_r1.engine.cuda_runner import CudaForwardRunner

    monkeypatch.setattr(engines, "_make_forward_runner", CudaForwardRunner)
    monkeypatch.setattr(path_table, "FIRST_SHAPE", (1, 1))
    monkeypatch.setattr(drafter.Drafter, "least_chance", lambda self, rows: 0)
    plain, prompts = FAMILIES[name].make(vocab_size=12), [[5, 9, 5], [5, 9, 7, 1]]
    sampler = make_sampler(plain, 40, device=gpu)
    for _ in range(2):
        samples = sample_all(sampler, prompts, max_tokens=4, temperature=0.3)
        assert_plain_logprobs(plain, prompts, samples, 0.3, tolerance=5e-4)
        prompts = [[*prompt, *sample.token_ids, 2] for prompt, sample in zip(prompts, samples, strict=True)][::-1]


def test_a_step_uploads_only_the_slots_that_are_new(gpu, monkeypatch):
    import torch

    sizes, upload = [], path_table.upload
    monkeypatch.setattr(path_table, "upload", lambda array, to: sizes.append(array.shape[1]) or upload(array, to))
    table, first, second = path_table.PathTable(torch.device(gpu)), np.arange(1, 1001), np.arange(2001, 3001)
    table.update([first[:900], second[:500]])
    second[499] = 7
    starts = table.update([second[:502], first[:901]])
    assert sizes == [1400, 4] and table.slots[starts[0] :][:502].tolist() == second[:502].tolist()
    del first
    assert table.update([np.arange(5)[:3]]) == starts[1]


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_the_kernel_compiles_within_the_cards_shared_memory(architecture, tmp_path):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", COMPILE, str(architecture)]
    run = subprocess.run(
        command, cwd=ROOT, env=variables | {"TRITON_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert 0 < max(map(int, run.stdout.split())) <= SHARED_MEMORY[architecture]
