recipe:
  mode: step
  size: 5
  max_distance: 6
  train_mazes: 2000
  val_mazes: 200
  # White pictures, to see what guessing earns.
  blank: false

choices:
  recipe.mode: [step, walk]

imports: [recipes.maze.maze_agent_flow]
data:
  raw_columns: [seed]
  prepare_row: recipes.maze.data_preprocess.rows:prepare_row
  default_rows: recipes.maze.data_preprocess.rows:default_rows
  demonstrator: recipes.maze.player:demonstrator
  train_batch_size: 32
  max_prompt_length: 4096
  max_response_length: 16
actor_rollout_ref:
  rollout.agent:
    default_agent_flow: maze_agent
    flow_args: {mode: "${recipe.mode}", blank: "${recipe.blank}"}
    max_steps: 8
    episode_timeout: 3600

variants:
  - when: {profile: cpu}
    recipe: {size: 3, max_distance: 1, train_mazes: 160, val_mazes: 100}
    data: {train_batch_size: 8, max_response_length: 3}
    trainer: {total_training_steps: 60, test_freq: 20, save_freq: 20}
    actor_rollout_ref:
      model: {path: HuggingFaceTB/SmolVLM-256M-Instruct, train_only: [self_attn]}
      actor.optim: {lr: 5.0e-5, lr_warmup_steps: 4}
    variants:
      - when: {recipe.mode: walk}
        recipe.max_distance: 3
        data.train_batch_size: 4
        trainer: {total_training_steps: 20, test_freq: 20, save_freq: 10}
        actor_rollout_ref.rollout.agent.max_steps: 4

      - when: {algorithm.name: sft}
        data.max_response_length: 16

  - when: {profile: gpu}
    actor_rollout_ref.model.path: HuggingFaceTB/SmolVLM-256M-Instruct
    trainer: {total_epochs: 3, test_freq: 20}

  - when: {profile: cluster}
    actor_rollout_ref.model.path: Qwen/Qwen3-VL-4B-Instruct
    data.train_batch_size: 128
    trainer: {total_epochs: 10, test_freq: 20}

  # One tile, where SmolVLM's processor would make seventeen. A condition sees only a model that is given.
  - when: {actor_rollout_ref.model.path: HuggingFaceTB/SmolVLM-256M-Instruct}
    actor_rollout_ref.model.image_processor.size.longest_edge: 512

  - when: {profile: [cpu, gpu]}
    unless_given: [actor_rollout_ref.model.path]
    actor_rollout_ref.model.image_processor.size.longest_edge: 512
