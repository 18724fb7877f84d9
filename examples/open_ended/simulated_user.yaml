# From the checkout, with the customer's model behind any OpenAI-compatible endpoint:
#   agent-r1 train --conf examples/open_ended/simulated_user.yaml agent.roles.customer.base_url=URL
data:
  train_files: examples/open_ended/customers.jsonl
  train_batch_size: 2
  max_prompt_length: 1024
  max_response_length: 64
actor_rollout_ref:
  rollout:
    agent:
      default_agent_flow: examples/open_ended/simulated_user.py:converse
      roles:
        customer: {base_url: "http://127.0.0.1:8000/v1", model: Qwen/Qwen3-4B-Instruct-2507}
trainer:
  total_training_steps: 10
