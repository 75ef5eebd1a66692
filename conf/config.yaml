defaults:
  - settings_schema
  - hydra_choices
  - _self_
  - recipe: classic_control
  - eval: default
  - wandb: default
  - checkpoint: default
  - env: cartpole
  # After env, so that an algo's choice of recipe takes precedence.
  - algo: dqn
  - experiment: null
  # Hydra's own logs quote the command line, which may hold secrets.
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

seed: 0
total_timesteps: 100000
# Env steps between two rows of training statistics.
log_every: 1000
# torch threads per job. Small networks are fastest on one thread.
threads: 1
output_dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}

# Constructor arguments for one algo of a sweep, as in per_algo.ppo.learning_rate=0.001.
per_algo: {}

env:
  id: null
  _target_: null
  kwargs: {}
  wrappers: []
  n_envs: 1
  subprocess: false
  normalize: false
  normalize_kwargs: {}

hydra:
  # Each job writes its own config.yaml, with secrets redacted.
  output_subdir: null
  job:
    name: sb3-qext
  run:
    dir: ${output_dir}
  sweep:
    dir: ${output_dir}
    subdir: ${hydra.job.num}-${hydra.runtime.choices.algo}-${hydra.runtime.choices.env}-seed${seed}
  help:
    header: |
      Train one agent, or a sweep of them with -m or an experiment.

        sb3-qext train algo=double_dqn env=cartpole algo.dueling=true recipe.gamma=0.98
        sb3-qext train -m algo=dqn,rainbow env=cartpole,acrobot seed=0,1,2
        sb3-qext train -m algo=ppo,rainbow env=gym env.id=Acrobot-v1 per_algo.rainbow.n_steps=3,5
        sb3-qext train experiment=rainbow_ablation output_dir=runs/ablation
