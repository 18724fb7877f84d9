"""The metadata is in pyproject.toml. This file makes an extra of each recipe's requirements.txt."""

from pathlib import Path

from setuptools import setup

# With a later one, vLLM 0.24 cannot load Mistral 3, Gemma 4 or the Granite 4 hybrid.
TRANSFORMERS_OF_VLLM = "transformers==5.9.0"

extras = {
    "dev": ["anthropic", "import-linter", "mypy", "pytest", "pytest-xdist", "ruff", "types-PyYAML", "types-jsonschema"]
}
# verl's workers import the last three without declaring them.
extras["verl"] = ["verl==0.9.1", "fastapi", "uvicorn", "cachetools"]
extras["vllm"] = ["vllm==0.24.*", TRANSFORMERS_OF_VLLM]
extras["cluster"] = ["verl[vllm]==0.9.1", *extras["vllm"]]
# What vLLM 0.24.0 imports on a CPU. It would bring CUDA's torch, so scripts/environment.sh adds it by itself.
extras["vllm-cpu"] = [
    *(TRANSFORMERS_OF_VLLM, "fastapi>=0.133,<0.137", "blake3", "cbor2"),
    *("einops", "llguidance>=1.7,<1.8", "loguru", "mistral_common>=1.11.3"),
    *("model-hosting-container-standards>=0.1.14,<1", "msgspec", "openai-harmony>=0.0.3", "partial-json-parser"),
    *("prometheus_client", "prometheus-fastapi-instrumentator>=8", "py-cpuinfo", "pybase64"),
    *("python-json-logger", "pyzmq", "sentencepiece", "setproctitle"),
    *("uvloop", "watchfiles", "apache-tvm-ffi==0.1.9"),
    *("cachetools", "cloudpickle", "uvicorn"),
]
extras["agentscope"] = ["agentscope>=2.0.11,<3"]
extras["tinker"] = ["tinker>=0.43,<0.44", "httpx"]
extras["quantization"] = ["bitsandbytes>=0.49"]
extras["tensorboard"] = ["tensorboard>=2.18"]
extras["swanlab"] = ["swanlab>=0.10"]
extras["wandb"] = ["wandb>=0.22"]
# The client, and what its local SQLite store needs. The full package would hold pyarrow back.
extras["mlflow"] = ["mlflow-skinny>=3.7", "sqlalchemy", "alembic"]
for name in ("agentscope", "tinker", "quantization", "tensorboard", "swanlab", "wandb", "mlflow"):
    extras["dev"] += extras[name]
extras["test"] = ["psutil", "pytest", "pyzmq"]
# Only for tests/frameworks. OpenEnv needs mcp 1, and naming it spares pip a long search.
extras["frameworks"] = [
    *("anthropic", "dspy>=3.5", "langchain>=1.7", "langchain-openai", "openai-agents>=0.28"),
    *("pydantic-ai-slim[openai]>=2", "mcp<2", "gymnasium>=1", "openenv>=0.10", "reasoning-gym>=0.1.25"),
    *("verifiers==0.3.1", "ipykernel", "nbclient", "pytest-xdist"),
]
extras["figures"] = ["matplotlib>=3.7"]
extras["modelscope"] = ["modelscope-hub>=0.5.1"]
extras["docs"] = ["mkdocs>=1.6,<2", "mkdocstrings-python"]
extras["dev"] += [*extras["docs"], *extras["figures"], "mcp>=2"]
extras["benchmarks"] = ["matplotlib", "playwright", "psutil"]
recipes = {path.parent.name: path for path in Path(__file__).parent.glob("recipes/*/requirements.txt")}
for name, path in recipes.items():
    lines = (line.partition("#")[0].strip() for line in path.read_text(encoding="utf-8").splitlines())
    extras[name] = [line for line in lines if line]
extras["dev"] += ["playwright", "psutil", *(line for name in recipes for line in extras[name])]

setup(extras_require=extras)
