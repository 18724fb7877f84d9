recipe:
  mode: single
  prompt_style: reasoning
  numbers: 3
  data_seed: 0

choices:
  recipe.mode: [single, stepwise]
  recipe.prompt_style: [short, reasoning]
  recipe.numbers: [3, 4, 5, 6]

imports: [recipes.countdown.countdown_agent_flow]
custom_reward_function:
  path: recipes.countdown.reward_fn
data:
  raw_columns: [target, nums]
  prepare_row: recipes.countdown.data_preprocess.rows:prepare_row
  default_rows: recipes.countdown.data_preprocess.rows:generated_rows
  train_batch_size: 32
  max_prompt_length: 512
  max_response_length: 512
actor_rollout_ref:
  rollout:
    agent:
      default_agent_flow: countdown

variants:
  - when: {recipe.mode: stepwise}
    actor_rollout_ref.rollout.agent:
      default_agent_flow: countdown_stepwise
      flow_args: {prompt_style: "${recipe.prompt_style}"}

  - when: {profile: cpu}
    recipe.prompt_style: short
    algorithm.use_kl_in_reward: false
    data.train_batch_size: 12
    actor_rollout_ref:
      model.train_only: [self_attn]
      rollout.n: 16
      actor:
        use_kl_loss: false
        optim: {lr: 1.5e-4, lr_warmup_steps: 10, betas: [0.9, 0.99]}
    trainer:
      total_training_steps: 150

  - when: {recipe.prompt_style: short}
    data.max_response_length: 16
