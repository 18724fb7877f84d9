recipe:
  mode: single
  # A copy of mbpp.jsonl, or of the hub's folder, to read in place of the download.
  source: null

choices:
  recipe.mode: [single, tool]

resources: [recipe.source]

imports: [recipes.mbpp.mbpp_agent_flow]
custom_reward_function:
  path: recipes.mbpp.reward_fn
data:
  raw_columns: [text, test_list]
  prepare_row: recipes.mbpp.data_preprocess.rows:prepare_row
  default_rows: recipes.mbpp.data_preprocess.rows:default_rows
  demonstrator: recipes.mbpp.player:demonstrator
  train_batch_size: 32
  max_prompt_length: 4096
  max_response_length: 768
actor_rollout_ref:
  rollout.agent: {max_steps: 4, episode_timeout: 3600, max_concurrency: 256}

variants:
  - when: {profile: cpu}
    data: {train_batch_size: 4, max_response_length: 192, val_max_samples: 100}
    trainer: {total_training_steps: 20, test_freq: 20, save_freq: 10}
    actor_rollout_ref:
      model.train_only: [self_attn]
      actor: {ppo_max_token_len_per_gpu: 2048, optim.lr: 1.0e-5}
    variants:
      - when: {actor_rollout_ref.model.path: HuggingFaceTB/SmolLM2-135M-Instruct}
        trainer.warm_start: true

      # Right code is rare, so it takes a large group, and careful sampling, to hold some.
      - when: {algorithm.name: [grpo, gspo, gigpo, graphgpo, dapo, dr_grpo, cispo, rloo, reinforce, reinforce_plus_plus, ppo, steppo, capo]}
        actor_rollout_ref.rollout: {n: 16, temperature: 0.7}

      - when: {algorithm.name: sft}
        data: {train_batch_size: 8, max_response_length: 512}
        trainer: {total_training_steps: 30, val_before_train: false, test_freq: 30, save_freq: 30}
        actor_rollout_ref:
          model: {dtype: auto, train_only: []}
          actor.optim: {lr: 1.0e-4, lr_warmup_steps: 3, lr_scheduler_type: cosine, min_lr_ratio: 0.1}

  - when: {profile: gpu}
    trainer: {total_epochs: 10, test_freq: 20}

  - when: {profile: cluster}
    data: {train_batch_size: 64, max_response_length: 2048, max_prompt_length: 8192}
    actor_rollout_ref.actor.ppo_max_token_len_per_gpu: 10240
    trainer: {total_epochs: 15, test_freq: 20}

  # On every profile.
  - when: {recipe.mode: tool}
    actor_rollout_ref.rollout.agent.default_agent_flow: mbpp_tool
