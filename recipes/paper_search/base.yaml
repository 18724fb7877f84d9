recipe:
  data_dir: data/pasa
  paper_url: null
  paper_requests_per_second: null
  search_source: papers
  serper_url: https://google.serper.dev
  cutoff_date: null
  selector_url: null
  selector_model: cross-encoder/ms-marco-MiniLM-L6-v2
  selector_device: cpu
  selector_prompt: null
  selector_last_class: irrelevant
  service_timeout: 120.0
  search_top_k: 10
  citations_limit: 30
  references_limit: 99
  max_parallel_calls: 5
  reward: selector
  reward_top_k: 3
  use_discrete_reward: false
  score_threshold: 0.4
  pool_threshold: 0.01
  search_cost: 0.0
  expand_cost: 0.0
  shown_papers: 10
  abstract_words: 400
  prompt_style: reasoning

choices:
  recipe.search_source: [papers, serper]
  recipe.selector_last_class: [irrelevant, relevant]
  recipe.reward: [selector, labels]
  recipe.prompt_style: [compact, short, reasoning]

resources:
  - recipe.paper_requests_per_second
  - recipe.serper_url
  - recipe.selector_url
  - recipe.selector_device
  - recipe.service_timeout

imports: [recipes.paper_search.paper_search_agent_flow]
data:
  raw_columns: [question]
  prepare_row: recipes.paper_search.data_preprocess.rows:prepare_row
  default_rows: recipes.paper_search.data_preprocess.rows:default_rows
  demonstrator: recipes.paper_search.player:demonstrator
  train_batch_size: 16
  max_prompt_length: 4096
  max_response_length: 512
actor_rollout_ref:
  rollout.agent:
    default_agent_flow: paper_search_agent
    episode_timeout: 7200
    max_steps: 5
    flow_args: ${recipe}

variants:
  - when: {profile: cpu}
    recipe: {search_top_k: 5, citations_limit: 10, references_limit: 20, shown_papers: 3, abstract_words: 0}
    recipe.prompt_style: compact
    data: {train_batch_size: 4, max_prompt_length: 1024, max_response_length: 48, val_max_samples: 8}
    trainer.total_training_steps: 10
    actor_rollout_ref:
      model.train_only: [self_attn]
      rollout.agent.max_steps: 3
      actor.optim.lr: 1.0e-5
    variants:
      - when: {recipe.prompt_style: compact}
        data.val_max_samples: 50
        trainer: {total_training_steps: 20, test_freq: 20, save_freq: 10}
        actor_rollout_ref.actor.ppo_max_token_len_per_gpu: 2048
        variants:
          - when: {actor_rollout_ref.model.path: HuggingFaceTB/SmolLM2-135M-Instruct}
            actor_rollout_ref.model.custom_chat_template: compact
            trainer.warm_start: true

          - when: {algorithm.name: sft}
            data.train_batch_size: 4
            trainer: {total_training_steps: 50, val_before_train: false, test_freq: 50, save_freq: 50}
            actor_rollout_ref:
              model: {dtype: auto, train_only: []}
              actor.optim: {lr: 2.0e-4, lr_warmup_steps: 3, lr_scheduler_type: cosine, min_lr_ratio: 0.1}

  - when: {profile: gpu}
    recipe: {selector_device: cuda, abstract_words: 80}
    trainer.total_training_steps: 200

  - when: {profile: cluster}
    data: {max_prompt_length: 10240, max_response_length: 4096, filter_overlong_prompts: true}
    actor_rollout_ref.actor: {ppo_max_token_len_per_gpu: 14336, clip_ratio_c: 10.0, loss_agg_mode: seq-mean-token-mean}
    trainer: {total_epochs: 20, test_freq: 20, save_freq: 100}
    variants:
      - when: {algorithm.name: [ppo, steppo, capo]}
        data.train_batch_size: 128

      # The published schedule. A command that gives its own size counts tasks, and the reinforce loss allows one update.
      - when: {actor_rollout_ref.actor.policy_loss.loss_mode: [vanilla, gspo, cispo, capo]}
        unless_given: [actor_rollout_ref.actor.ppo_mini_batch_size]
        actor_rollout_ref.actor: {ppo_mini_batch_size: "${data.train_batch_size}", ppo_mini_batch_unit: steps}
