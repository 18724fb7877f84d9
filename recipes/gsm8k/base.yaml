recipe:
  mode: single
  prompt_style: full

choices:
  recipe.mode: [single, tool]
  recipe.prompt_style: [compact, full]

# The compact style has a flow of its own, which already gives its runs another folder.
resources: [recipe.prompt_style]

imports: [recipes.gsm8k.gsm8k_agent_flow]
custom_reward_function:
  path: recipes.gsm8k.reward_fn
data:
  raw_columns: [question, answer]
  prepare_row: recipes.gsm8k.data_preprocess.rows:prepare_row
  default_rows: recipes.gsm8k.data_preprocess.rows:downloaded_rows
  demonstrator: recipes.gsm8k.player:demonstrator
  train_batch_size: 128
  max_prompt_length: 512
  max_response_length: 1024
actor_rollout_ref:
  rollout.agent: {max_steps: 5, episode_timeout: 3600}

variants:
  # Agent-R1's tool command, which leaves the environment to the rows. It comes first, as the profiles ask for the mode.
  - when: {actor_rollout_ref.rollout.agent.default_agent_flow: agent_env_loop}
    unless_given:
      - actor_rollout_ref.rollout.agent.flow_args.env_type
      - actor_rollout_ref.rollout.agent.agent_flow_config_path
      - task_reader.type
    recipe.mode: tool
    data.prepare_row: recipes.gsm8k.data_preprocess.rows:prepare_row_with_env
    actor_rollout_ref.actor.ppo_mini_batch_unit: steps

  - when: {algorithm.name: [ppo, steppo, capo]}
    actor_rollout_ref.actor.ppo_mini_batch_size: 32

  - when: {profile: cpu}
    data: {train_batch_size: 8, max_response_length: 192, val_max_samples: 32}
    trainer: {total_training_steps: 10}
    actor_rollout_ref:
      model.train_only: [self_attn]
      actor: {ppo_max_token_len_per_gpu: 768, optim.lr: 1.0e-5}
    variants:
      - when: {algorithm.name: sft}
        data.max_response_length: 512

      # A command that names its flow, as a run's config.yaml does, keeps the style that it has.
      - when: {recipe.mode: tool}
        unless_given: [actor_rollout_ref.rollout.agent.default_agent_flow]
        recipe.prompt_style: compact

      - when: {recipe.prompt_style: compact}
        data: {train_batch_size: 4, max_response_length: 80, val_max_samples: 200}
        trainer: {total_training_steps: 15, test_freq: 15, save_freq: 10}
        actor_rollout_ref: {rollout.agent.max_steps: 3, actor.ppo_max_token_len_per_gpu: 2048}
        variants:
          - when: {actor_rollout_ref.model.path: HuggingFaceTB/SmolLM2-135M-Instruct}
            actor_rollout_ref.model.custom_chat_template: compact
            trainer.warm_start: true

          # A right answer is rare, so it takes a large group to hold one.
          - when: {algorithm.name: [grpo, gspo, gigpo, graphgpo, dapo, dr_grpo, cispo, rloo, reinforce, reinforce_plus_plus, ppo, steppo, capo]}
            actor_rollout_ref.rollout.n: 32

          - when: {algorithm.name: sft}
            data: {train_batch_size: 8, max_response_length: 192}
            trainer: {total_training_steps: 150, val_before_train: false, test_freq: 150, save_freq: 50}
            actor_rollout_ref:
              model: {dtype: auto, train_only: []}
              actor.optim: {lr: 2.0e-4, lr_warmup_steps: 3, lr_scheduler_type: cosine, min_lr_ratio: 0.1}

  - when: {profile: cluster}
    actor_rollout_ref.model.path: Qwen/Qwen2.5-3B-Instruct
    data.filter_overlong_prompts: true
    trainer: {n_gpus_per_node: 2, total_epochs: 15, test_freq: 20}
    variants:
      - when: {algorithm.name: grpo, actor_rollout_ref.actor.policy_loss.loss_mode: [vanilla, gspo]}
        data.train_batch_size: 1024
        actor_rollout_ref: {actor.ppo_mini_batch_size: 128, rollout.n: 5}

      - when: {algorithm.name: [ppo, steppo, capo]}
        data.train_batch_size: 1024
        actor_rollout_ref.actor.ppo_mini_batch_size: 128
        # Two models and their optimizers leave vLLM no room on two GPUs.
        actor_rollout_ref.actor.fsdp_config: {param_offload: true, optimizer_offload: true}
        critic.model.fsdp_config: {param_offload: true, optimizer_offload: true}

      - when: {recipe.mode: tool}
        actor_rollout_ref.model.path: Qwen/Qwen3-4B-Instruct-2507
        data.max_response_length: 2048
        trainer.test_freq: 5
        variants:
          - when: {algorithm.name: grpo, actor_rollout_ref.actor.policy_loss.loss_mode: [vanilla, gspo]}
            data.train_batch_size: 256
            actor_rollout_ref.actor.ppo_mini_batch_size: 32

          - when: {algorithm.name: [ppo, steppo, capo]}
            data.train_batch_size: 256
            actor_rollout_ref.actor.ppo_mini_batch_size: 32

          # A command that gives its own size counts tasks.
          - unless_given: [actor_rollout_ref.actor.ppo_mini_batch_size]
            actor_rollout_ref.actor.ppo_mini_batch_unit: steps

  # On every profile.
  - when: {recipe.mode: tool}
    actor_rollout_ref.rollout.agent.default_agent_flow: gsm8k_tool
    data.max_prompt_length: 4096
    variants:
      - when: {recipe.prompt_style: compact}
        actor_rollout_ref.rollout.agent.default_agent_flow: gsm8k_compact_tool
