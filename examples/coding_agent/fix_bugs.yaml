# From the checkout: agent-r1 train --conf examples/coding_agent/fix_bugs.yaml
data:
  train_files: examples/coding_agent/tasks.jsonl
  train_batch_size: 2
  max_prompt_length: 2048
  max_response_length: 128
actor_rollout_ref:
  rollout:
    agent:
      default_agent_flow: command
      flow_args:
        command: python examples/coding_agent/agent.py
        sandbox: true
      evaluator: examples/coding_agent/hidden_tests.py:passes
      # The model's own commands can end its agent, or pass a limit.
      policy_errors: [CommandFailed]
      max_concurrency: 16
trainer:
  total_training_steps: 5
