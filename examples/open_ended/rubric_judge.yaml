# From the checkout, with JUDGE_URL, JUDGE_MODEL and JUDGE_KEY set for any OpenAI-compatible endpoint:
#   agent-r1 train --conf examples/open_ended/rubric_judge.yaml
data:
  train_files: examples/open_ended/requests.jsonl
  train_batch_size: 4
  max_response_length: 128
actor_rollout_ref:
  rollout:
    agent:
      evaluator: examples/open_ended/rubric_judge.py:grade
      max_concurrency: 16
trainer:
  total_training_steps: 10
