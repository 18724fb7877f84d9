# From the checkout: agent-r1 train --conf examples/frameworks/stories.yaml agent.default_agent_flow=FILE:agent
data:
  default_rows: examples/frameworks/stories.py:word_problems
  train_batch_size: 8
  max_prompt_length: 2048
  max_response_length: 48
custom_reward_function.path: examples/frameworks/stories.py
agent:
  default_agent_flow: examples/frameworks/with_agents_sdk.py:agent
  # What each library raises when the model's reply is at fault.
  policy_errors: [MaxTurnsExceeded, ModelBehaviorError, AdapterParseError, UnexpectedModelBehavior, UsageLimitExceeded]
model.train_only: [self_attn]
actor: {use_kl_loss: false, optim.lr: 6.0e-5}
trainer.total_training_steps: 25
