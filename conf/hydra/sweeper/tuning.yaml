_target_: sb3_qext.experiments.tuning.plugin.TuningSweeper
# Per algo. Pruned and failed trials count.
n_trials: 20
# A trial's score is its mean final return over this many seeds.
n_seeds: 3
# The best trial and the defaults then run on this many other seeds. 0 skips the comparison.
n_validation_seeds: 10
# The number of parallel trials. null follows hydra.launcher.n_jobs.
n_jobs: null
sampler:
  _target_: optuna.samplers.TPESampler
  seed: 0
  n_startup_trials: 8
# A pruner's step is a percentage of one run: 50 is the middle of the first seed, and 100 its end. null disables pruning.
pruner:
  _target_: optuna.pruners.MedianPruner
  n_startup_trials: 4
  n_warmup_steps: 50
# Ranges to add to the search space, and fixed values that remove a setting from it, as on the command line.
params: {}
# A key of search_spaces. auto selects it by the agent class, and null searches only the ranges that you give.
search_space: auto
# tag(log_complement, ...) samples 1 - value on a log scale.
search_spaces:
  # Also for SB3's DQN, so that both sides of a comparison search the same ranges.
  discrete:
    recipe.learning_rate: tag(log, interval(5e-5, 5e-3))
    recipe.gamma: tag(log_complement, interval(0.9, 0.999))
    recipe.batch_size: choice(32, 64, 128, 256)
    recipe.target_update_interval: tag(log, int(interval(50, 10000)))
    recipe.exploration_fraction: interval(0.02, 0.5)
    recipe.exploration_final_eps: tag(log, interval(0.005, 0.2))
  continuous:
    recipe.learning_rate: tag(log, interval(1e-4, 3e-3))
    recipe.gamma: tag(log_complement, interval(0.9, 0.999))
    recipe.batch_size: choice(64, 128, 256)
    recipe.tau: tag(log, interval(0.001, 0.05))
    recipe.exploration_noise: tag(log, interval(0.05, 0.5))
  tabular:
    recipe.gamma: tag(log_complement, interval(0.9, 0.999))
    recipe.visit_exponent: interval(0.51, 0.9)
    recipe.exploration_fraction: interval(0.1, 0.9)
    recipe.exploration_final_eps: tag(log, interval(0.01, 0.3))
  fitted:
    recipe.learning_rate: tag(log, interval(3e-4, 1e-2))
    recipe.gamma: tag(log_complement, interval(0.9, 0.999))
    recipe.gradient_steps: tag(log, int(interval(20, 200)))
  # PPO, MaskablePPO and RecurrentPPO. Every batch_size divides every n_steps.
  ppo:
    recipe.learning_rate: tag(log, interval(3e-5, 3e-3))
    recipe.gamma: tag(log_complement, interval(0.9, 0.999))
    recipe.gae_lambda: tag(log_complement, interval(0.8, 0.99))
    recipe.n_steps: choice(128, 256, 512, 1024, 2048)
    recipe.batch_size: choice(32, 64, 128)
    recipe.ent_coef: tag(log, interval(1e-5, 0.05))
  sac:
    recipe.learning_rate: tag(log, interval(1e-4, 3e-3))
    recipe.gamma: tag(log_complement, interval(0.9, 0.999))
    recipe.batch_size: choice(64, 128, 256)
    recipe.tau: tag(log, interval(0.001, 0.05))
  td3:
    recipe.learning_rate: tag(log, interval(1e-4, 3e-3))
    recipe.gamma: tag(log_complement, interval(0.9, 0.999))
    recipe.batch_size: choice(64, 128, 256)
    recipe.tau: tag(log, interval(0.001, 0.05))
    recipe.target_policy_noise: tag(log, interval(0.05, 0.5))
