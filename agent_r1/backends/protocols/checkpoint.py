"""What all back ends' checkpoints share. It imports no torch, since the viewer reads run folders too."""

POLICY_FOLDER = "huggingface"
"""Where in a checkpoint every back end puts the policy for transformers, or for peft."""
