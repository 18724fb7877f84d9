"""Converting between a model's tokens and messages, reasoning and tool calls."""
