"""The OpenAI-compatible endpoint through which `@rollout` flows and workflows reach the model."""
