recipe:
  mode: single

choices:
  recipe.mode: [single, tool]

imports: [recipes.gsm8k.gsm8k_agent_flow]
custom_reward_function:
  path: recipes.gsm8k.reward_fn
data:
  raw_columns: [question, answer]
  prepare_row: recipes.gsm8k.data_preprocess.rows:prepare_row
  default_rows: recipes.gsm8k.data_preprocess.rows:downloaded_rows
  train_batch_size: 128
  max_prompt_length: 512
  max_response_length: 1024
actor_rollout_ref:
  rollout.agent.max_steps: 5

variants:
  - when: {algorithm.name: [ppo, steppo]}
    actor_rollout_ref.actor.ppo_mini_batch_size: 32

  - when: {recipe.mode: tool}
    actor_rollout_ref.rollout.agent.default_agent_flow: gsm8k_tool
    data.max_prompt_length: 4096

  - when: {profile: cpu}
    data: {train_batch_size: 8, max_response_length: 192, val_max_samples: 32}
    trainer: {total_training_steps: 10}
    actor_rollout_ref:
      model.train_only: [self_attn]
      actor: {ppo_max_token_len_per_gpu: 768, optim.lr: 1.0e-5}
