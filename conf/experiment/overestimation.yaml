# @package _global_
# Predicted Q-values against actual returns, for single and double estimators.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: range(5)
      algo: dqn,double_dqn
      recipe: textbook
      eval.bias_episodes: 5
    studies:
      actions:
        - seed=range(5)
        - algo=tabular,double_tabular
        - env=maximization_bias
        - env.kwargs.n_actions=2,8,16,32
        - env.kwargs.noise=1
      noise:
        - seed=range(5)
        - algo=tabular,double_tabular
        - env=maximization_bias
        - env.kwargs.n_actions=8
        - env.kwargs.noise=0,1,2,4
      networks:
        - seed=range(5)
        - algo=dqn,double_dqn
        - env=maximization_bias
        - env.kwargs.n_actions=32
        - env.kwargs.noise=2
        - recipe=textbook
        - recipe.learning_rate=0.005
        - total_timesteps=5000
