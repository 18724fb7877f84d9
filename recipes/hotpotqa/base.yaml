recipe:
  data_dir: data/corpus
  cross_eval: []
  embedding_model_name: null
  embedding_device: cpu
  top_k: 5
  passage_characters: 1200
  max_parallel_calls: 4
  force_first_search: true
  search_timeout: 600.0
  prompt_style: reasoning

choices:
  recipe.prompt_style: [compact, short, reasoning]

resources: [recipe.embedding_device, recipe.search_timeout]

imports: [recipes.hotpotqa.hotpotqa_agent_flow]
custom_reward_function:
  path: recipes.hotpotqa.reward_fn
data:
  raw_columns: [question, answer]
  prepare_row: recipes.hotpotqa.data_preprocess.rows:prepare_row
  default_rows: recipes.hotpotqa.data_preprocess.rows:default_rows
  demonstrator: recipes.hotpotqa.player:demonstrator
  train_batch_size: 32
  max_prompt_length: 4096
  max_response_length: 512
actor_rollout_ref:
  rollout.agent:
    default_agent_flow: hotpotqa_agent
    episode_timeout: 7200
    max_steps: 5
    flow_args: ${recipe}

variants:
  - when: {profile: cpu}
    recipe: {top_k: 3, passage_characters: 500, prompt_style: compact}
    data: {train_batch_size: 4, max_prompt_length: 1536, max_response_length: 48, val_max_samples: 16}
    trainer.total_training_steps: 10
    actor_rollout_ref:
      model.train_only: [self_attn]
      rollout.agent.max_steps: 3
      actor.optim.lr: 1.0e-5
    variants:
      - when: {recipe.prompt_style: compact}
        recipe: {top_k: 2, passage_characters: 400}
        data: {train_batch_size: 8, val_max_samples: 100}
        trainer: {total_training_steps: 20, test_freq: 20, save_freq: 10}
        actor_rollout_ref.actor.ppo_max_token_len_per_gpu: 2048
        variants:
          - when: {actor_rollout_ref.model.path: HuggingFaceTB/SmolLM2-135M-Instruct}
            actor_rollout_ref.model.custom_chat_template: compact
            trainer.warm_start: true

          - when: {algorithm.name: sft}
            data.train_batch_size: 8
            trainer: {total_training_steps: 60, val_before_train: false, test_freq: 60, save_freq: 50}
            actor_rollout_ref:
              model: {dtype: auto, train_only: []}
              actor.optim: {lr: 1.0e-4, lr_warmup_steps: 3, lr_scheduler_type: cosine, min_lr_ratio: 0.1}

  - when: {profile: gpu}
    recipe.embedding_device: cuda
    data.val_max_samples: 500
    trainer.total_training_steps: 200

  - when: {profile: cluster}
    recipe.embedding_model_name: BAAI/bge-large-en-v1.5
    data: {max_prompt_length: 10240, max_response_length: 1024, filter_overlong_prompts: true}
    actor_rollout_ref.actor:
      ppo_max_token_len_per_gpu: 11264
      loss_agg_mode: seq-mean-token-mean
      clip_ratio: 0.2
    trainer: {total_epochs: 5, test_freq: 10, save_freq: 100}
    variants:
      # A command that gives a coefficient wants the KL term.
      - when: {algorithm.name: [ppo, steppo, capo, grpo]}
        unless_given: [actor_rollout_ref.actor.kl_loss_coef]
        actor_rollout_ref.actor.use_kl_loss: false

      - when: {algorithm.name: [ppo, steppo, capo]}
        data.train_batch_size: 256

      # The published schedule. A command that gives its own size counts tasks, and the reinforce loss allows one update.
      - when: {actor_rollout_ref.actor.policy_loss.loss_mode: [vanilla, gspo, cispo, capo]}
        unless_given: [actor_rollout_ref.actor.ppo_mini_batch_size]
        actor_rollout_ref.actor: {ppo_mini_batch_size: "${data.train_batch_size}", ppo_mini_batch_unit: steps}

  # On every profile. PPO and REINFORCE++ discount per token, where 0.99 would leave nothing of the reward.
  - when: {algorithm.name: [steppo, capo, reinforce]}
    algorithm.gamma: 0.99
