# Linear Q-learning by plain SGD, from uniformly random actions.
policy:
  _target_: hydra.utils.get_class
  path: sb3_qext.experiments.baird_policy.BairdPolicy
policy_kwargs:
  net_arch: []
  optimizer_class:
    _target_: hydra.utils.get_class
    path: torch.optim.SGD
learning_rate: 0.05
buffer_size: 10000
learning_starts: 200
batch_size: 32
gamma: 0.99
train_freq: 1
target_update_interval: 500
loss: squared
max_grad_norm: null
exploration_final_eps: 1.0
