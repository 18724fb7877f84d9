#!/usr/bin/env bash
# On one GPU: runs the CUDA tests, trains a tiny model in bfloat16, and prints the ratios to TRL. It downloads no model.
# Without a GPU: runs the kernel in Triton's interpreter, and compiles it for a T4 and an H100. Arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
cd "$ROOT"
if ! nvidia-smi >/dev/null 2>&1; then
    use_checkout_environment dev
    # Apart from the environment, where torch and the other tests would find it.
    if [[ ! -d .venv/triton/triton ]]; then
        "$PYTHON" -m pip install --quiet --no-deps --target .venv/triton triton==3.9.0
    fi
    TRITON_INTERPRET=1 PYTHONPATH="$ROOT/.venv/triton${PYTHONPATH:+:$PYTHONPATH}" exec "$PYTHON" -m pytest tests/on_gpu "$@"
fi
use_environment test,quantization
"$PYTHON" -c 'from agent_r1.backends.local.setup import check_machine; from agent_r1 import load_config
check_machine(load_config(["profile=gpu"]), print)'
"$PYTHON" -m pytest tests/on_gpu tests/engine tests/trainer/test_training.py -k "cuda or on_gpu" "$@"
"$PYTHON" -m benchmarks.speed --device cuda --precisions fastest --tokenizer offline --iterations 2
