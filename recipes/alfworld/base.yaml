recipe:
  data_dir: data/alfworld
  prompt_style: reasoning
  workers: 8
  max_open_games: 16
  engine_timeout: 120.0

choices:
  recipe.prompt_style: [compact, short, reasoning]

resources: [recipe.workers, recipe.max_open_games, recipe.engine_timeout]

imports: [recipes.alfworld.alfworld_agent_flow]
data:
  prepare_row: recipes.alfworld.data_preprocess.rows:prepare_row
  default_rows: recipes.alfworld.data_preprocess.rows:stored_rows
  demonstrator: recipes.alfworld.demonstrations.demonstrator:demonstrate
  train_batch_size: 16
  max_prompt_length: 4096
  max_response_length: 256
actor_rollout_ref:
  actor.loss_agg_mode: seq-mean-token-mean
  rollout.agent:
    default_agent_flow: alfworld_agent
    episode_timeout: 7200
    max_steps: 20
    flow_args:
      prompt_style: ${recipe.prompt_style}
      workers: ${recipe.workers}
      max_open_games: ${recipe.max_open_games}
      engine_timeout: ${recipe.engine_timeout}

variants:
  - when: {profile: cpu}
    recipe: {prompt_style: compact, workers: 2, max_open_games: 4}
    data: {train_batch_size: 2, val_max_samples: 2}
    trainer: {total_training_steps: 2}
    actor_rollout_ref:
      model.train_only: [self_attn]
      actor: {ppo_max_token_len_per_gpu: 1024, optim.lr: 1.0e-5}
      rollout.agent.max_steps: 4
    variants:
      - when: {algorithm.name: [grpo, gspo, gigpo, graphgpo, dapo, dr_grpo, cispo, rloo, reinforce, reinforce_plus_plus]}
        actor_rollout_ref.rollout.n: 4

      - when: {recipe.prompt_style: compact}
        recipe.max_open_games: 80
        data: {train_batch_size: 12, val_max_samples: 48}
        trainer: {total_training_steps: 45, test_freq: 15, save_freq: 5, best_metric: val-core/alfworld_valid_seen/*}
        actor_rollout_ref:
          model: {dtype: auto, train_only: [layers]}
          actor: {use_kl_loss: false, optim: {lr: 2.0e-5, lr_warmup_steps: 3}}
          rollout: {cache_gb: 3.0, agent.max_steps: 20}
        variants:
          - when: {actor_rollout_ref.model.path: HuggingFaceTB/SmolLM2-135M-Instruct}
            trainer.warm_start: true

          # A pass of the sampler for many episodes costs little more than one for a few.
          - when: {algorithm.name: [grpo, gspo, gigpo, graphgpo, dapo, dr_grpo, cispo, rloo, reinforce, reinforce_plus_plus]}
            actor_rollout_ref.rollout.n: 6

          # Different games share few tokens, and two models compute each. The value head starts at zero and gets few
          # updates.
          - when: {algorithm.name: [ppo, steppo, capo]}
            data.train_batch_size: 16
            critic.optim.lr: 1.0e-4
            trainer.critic_warmup: 5

          # Most groups win throughout. Dividing by their spread would make a lucky step count as much as a win.
          - when: {algorithm.name: gigpo}
            algorithm.gigpo.mode: mean_norm

          - when: {algorithm.name: sft}
            data: {train_batch_size: 4, default_rows: "recipes.alfworld.data_preprocess.rows:balanced_rows"}
            trainer: {total_training_steps: 250, val_before_train: false, test_freq: 250, save_freq: 50}
            actor_rollout_ref.actor:
              loss_agg_mode: token-mean
              optim: {lr: 3.0e-4, lr_warmup_steps: 5, lr_scheduler_type: cosine, min_lr_ratio: 0.03, betas: [0.9, 0.95]}

  - when: {profile: cluster}
    recipe: {workers: 32, max_open_games: 128}
    data: {max_prompt_length: 8192, max_response_length: 4096, filter_overlong_prompts: true}
    actor_rollout_ref.actor: {ppo_max_token_len_per_gpu: 12288, clip_ratio_c: 10.0}
    trainer: {total_epochs: 10, test_freq: 5, save_freq: 50}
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
    data: {max_prompt_length: 2048, max_response_length: 24}
    actor_rollout_ref.model.custom_chat_template: compact

  - when: {algorithm.name: sft}
    actor_rollout_ref.rollout.agent.max_steps: 50
