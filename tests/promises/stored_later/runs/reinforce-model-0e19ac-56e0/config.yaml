recipe: {}
profile: cpu
backend: local
imports: []
algorithm:
  name: reinforce
  adv_estimator: reinforce
  gamma: 1.0
  lam: 1.0
  norm_adv_by_std_in_grpo: true
  use_kl_in_reward: true
  kl_penalty: kl
  kl_ctrl:
    kl_coef: 0.001
  gigpo:
    step_advantage_w: 1.0
    mode: mean_std_norm
    enable_similarity: false
    similarity_thresh: 0.95
  filter_groups:
    enable: false
    max_num_gen_batches: 3
  rollout_correction:
    rollout_is: null
    rollout_is_threshold: 2.0
  args: {}
data:
  train_files:
  - tasks.jsonl
  val_files: []
  train_batch_size: 3
  val_max_samples: -1
  shuffle: true
  max_prompt_length: 512
  max_response_length: 6
  filter_overlong_prompts: false
  truncation: error
  apply_chat_template_kwargs: {}
  raw_columns: []
  prepare_row: null
  default_rows: null
  demonstrator: null
  return_raw_chat: true
task_reader:
  type: null
  dataset_file:
    training:
      file_path: []
    validation:
      file_path: []
  huggingface_dat_repo:
    dataset_path: null
    dataset_name: null
    training_split: train
    validation_split: null
    max_gb: 2.0
  env_service:
    env_url: null
    env_type: null
    training_split: train
    validation_split: val
    timeout: 60.0
  data_generation:
    document_path: []
    query_file: null
    task_num: 100
    llm_model: null
    base_url: null
    api_key_env: OPENAI_API_KEY
    temperature: 1.0
    chunk_size: 4000
    similarity_threshold: 0.8
    num_workers: 8
    timeout: 120.0
task_sources: {}
actor_rollout_ref:
  model:
    path: model
    dtype: float32
    custom_chat_template: null
    tool_format: auto
    trust_remote_code: false
    lora_adapter_path: null
    lora_rank: 0
    lora_alpha: 32.0
    target_modules: all-linear
    train_only: []
    enable_gradient_checkpointing: false
    use_prefix_tree: true
    use_remove_padding: true
  actor:
    optim:
      lr: 0.002
      betas:
      - 0.9
      - 0.999
      weight_decay: 0.01
      clip_grad: 1.0
      lr_warmup_steps: 0
      lr_scheduler_type: constant
      min_lr_ratio: 0.0
    policy_loss:
      loss_mode: reinforce
      args: {}
    loss_agg_mode: token-mean
    loss_scale_factor: null
    clip_ratio_low: null
    clip_ratio_high: null
    clip_ratio_c: 3.0
    entropy_coeff: 0.0
    entropy_target: null
    use_kl_loss: false
    kl_loss_coef: 0.001
    kl_loss_type: low_var_kl
    ppo_epochs: 1
    ppo_mini_batch_size: null
    ppo_mini_batch_unit: tasks
    ppo_max_token_len_per_gpu: 1024
    ppo_micro_batch_size_per_gpu: null
    fsdp_config:
      param_offload: false
      optimizer_offload: false
  rollout:
    'n': 1
    temperature: 1.0
    top_p: 1.0
    top_k: 1
    stop: []
    cache_gb: 1.0
    dtype: null
    val_kwargs:
      'n': 1
      temperature: 0.0
      top_p: 1.0
      top_k: -1
    agent:
      default_agent_flow: single_step_agent
      evaluator: null
      group_reward: null
      roles: {}
      agent_flow_config_path: null
      flow_args: {}
      max_steps: 10
      max_concurrency: 512
      episode_timeout: null
      isolation: thread
      max_processes: 128
      process_timeout: 300.0
      process_memory_gb: 4.0
      policy_errors: []
      policy_error_reward: 0.0
      num_workers: 8
    name: vllm
    server: null
    server_args: []
    timeout: 600.0
    tensor_model_parallel_size: 1
    gpu_memory_utilization: 0.5
    log_prob_micro_batch_size_per_gpu: null
    trace:
      backend: null
      token2text: false
      max_samples_per_step_per_worker: null
  ref:
    log_prob_micro_batch_size_per_gpu: null
    fsdp_config:
      param_offload: false
      optimizer_offload: false
critic:
  enable: null
  model:
    path: null
    enable_gradient_checkpointing: null
    use_remove_padding: true
    fsdp_config:
      param_offload: false
      optimizer_offload: false
  optim:
    lr: 1.0e-05
    betas:
    - 0.9
    - 0.999
    weight_decay: 0.01
    clip_grad: 1.0
    lr_warmup_steps: 0
    lr_scheduler_type: constant
    min_lr_ratio: 0.0
  cliprange_value: 0.5
  ppo_micro_batch_size_per_gpu: null
teacher:
  model:
    path: null
  coef: 1.0
reward_model:
  enable: false
custom_reward_function:
  path: agent.py
  name: compute_score
  reward_kwargs: {}
trainer:
  project_name: null
  experiment_name: null
  default_local_dir: null
  device: cpu
  seed: 0
  total_epochs: 1
  total_training_steps: 2
  critic_warmup: 0
  max_staleness: 0
  val_before_train: true
  val_only: false
  test_freq: 2
  save_freq: 2
  save_minutes: 30.0
  max_actor_ckpt_to_keep: 2
  best_metric: val-core/*
  warm_start: false
  resume_mode: auto
  max_failed_share: 0.25
  logger:
  - console
  n_gpus_per_node: 1
  nnodes: 1
  ray_address: null
  validation_data_dir: null
verl: {}
tinker:
  base_url: null
  timeout: 3600.0
  checkpoint_ttl: null
