"""A platform plugin that runs the official vLLM wheel, which has no CPU kernels, on plain torch: correct, and slow."""

import os

SWITCH = "AGENT_R1_VLLM_ON_CPU"


def register() -> str | None:
    """The plugin's entry point, which each vLLM process calls. It is opt-in, as a plugin wins over a real GPU."""
    if os.environ.get(SWITCH) != "1":
        return None
    from agent_r1.backends.vllm.on_cpu import smolvlm  # It loads torch.

    smolvlm.register()
    return f"{__name__}.platform.TorchPlatform"
