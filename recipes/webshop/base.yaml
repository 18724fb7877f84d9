recipe:
  data_dir: data/webshop_full
  env_url: null
  env_timeout: 30.0
  prompt_style: history
  reward: success
  success_reward: 10.0
  invalid_tool_call_penalty: 0.1

choices:
  recipe.prompt_style: [compact, short, history]
  recipe.reward: [success, task_score]

resources: [recipe.env_url, recipe.env_timeout]

imports: [recipes.webshop.webshop_agent_flow]
data:
  raw_columns: [goal_index]
  prepare_row: recipes.webshop.data_preprocess.rows:prepare_row
  default_rows: recipes.webshop.data_preprocess.rows:stored_rows
  demonstrator: recipes.webshop.player:demonstrator
  train_batch_size: 16
  max_prompt_length: 6144
  max_response_length: 256
actor_rollout_ref:
  actor.loss_agg_mode: seq-mean-token-mean
  rollout.agent:
    default_agent_flow: webshop_agent
    episode_timeout: 7200
    max_steps: 15
    flow_args:
      data_dir: ${recipe.data_dir}
      env_url: ${recipe.env_url}
      env_timeout: ${recipe.env_timeout}
      prompt_style: ${recipe.prompt_style}
      reward: ${recipe.reward}
      success_reward: ${recipe.success_reward}
      invalid_tool_call_penalty: ${recipe.invalid_tool_call_penalty}

variants:
  - when: {profile: cpu}
    recipe: {prompt_style: compact}
    data: {train_batch_size: 2, val_max_samples: 2, max_prompt_length: 3072}
    trainer.total_training_steps: 2
    actor_rollout_ref:
      model.train_only: [self_attn]
      actor: {ppo_max_token_len_per_gpu: 1024, optim.lr: 1.0e-5}
      rollout.agent.max_steps: 4
    variants:
      - when: {algorithm.name: [grpo, gspo, gigpo, graphgpo, dapo, dr_grpo, cispo, rloo, reinforce, reinforce_plus_plus]}
        actor_rollout_ref.rollout.n: 4

      - when: {recipe.prompt_style: compact}
        data:
          default_rows: recipes.webshop.data_preprocess.rows:rows_split_by_product
          train_batch_size: 16
          val_max_samples: 128
        trainer: {total_training_steps: 40, test_freq: 40, save_freq: 10}
        actor_rollout_ref:
          model: {dtype: auto, train_only: [layers]}
          # The warm start is all but deterministic, so at temperature 1 most groups would hold the same episode.
          rollout: {temperature: 1.2, cache_gb: 2.0, agent.max_steps: 10}
          actor: {ppo_max_token_len_per_gpu: 2048, use_kl_loss: false, optim: {lr: 2.0e-5, lr_warmup_steps: 3}}
        variants:
          - when: {actor_rollout_ref.model.path: HuggingFaceTB/SmolLM2-135M-Instruct}
            actor_rollout_ref.model.custom_chat_template: compact
            trainer.warm_start: true

          - when: {algorithm.name: [grpo, gspo, gigpo, graphgpo, dapo, dr_grpo, cispo, rloo, reinforce, reinforce_plus_plus]}
            actor_rollout_ref.rollout.n: 6

          - when: {algorithm.name: sft}
            data.train_batch_size: 4
            trainer: {total_training_steps: 150, val_before_train: false, test_freq: 150, save_freq: 50}
            actor_rollout_ref:
              model.train_only: []
              actor.optim: {lr: 2.0e-4, lr_warmup_steps: 3, lr_scheduler_type: cosine, min_lr_ratio: 0.1}

  - when: {profile: gpu}
    data.val_max_samples: 100
    trainer.total_training_steps: 200

  - when: {profile: cluster}
    data: {max_prompt_length: 8192, max_response_length: 4096, filter_overlong_prompts: true}
    actor_rollout_ref.actor: {ppo_max_token_len_per_gpu: 12288, clip_ratio_c: 10.0}
    trainer: {total_epochs: 10, test_freq: 5, save_freq: 100}
    variants:
      - when: {algorithm.name: [ppo, steppo, capo]}
        data.train_batch_size: 128

      # The published schedule. A command that gives its own size counts tasks, and the reinforce loss allows one update.
      - when: {actor_rollout_ref.actor.policy_loss.loss_mode: [vanilla, gspo, cispo, capo]}
        unless_given: [actor_rollout_ref.actor.ppo_mini_batch_size]
        actor_rollout_ref.actor: {ppo_mini_batch_size: "${data.train_batch_size}", ppo_mini_batch_unit: steps}

  # On every profile.
  - when: {recipe.prompt_style: short}
    data.max_response_length: 48

  - when: {recipe.prompt_style: compact}
    data.max_response_length: 80
