"""The one training loop."""

from pathlib import Path

from agent_r1.config.schema import Config


def train(config: Config) -> Path:
    """Run, or resume, what the configuration describes. Returns the run folder."""
    # Imported here so that importing the package does not load torch.
    from agent_r1.trainer.launch import launch

    return launch(config)
