# TabularQLearning's own defaults.
learning_rate: visits
visit_exponent: 0.55
gamma: 0.99
exploration_fraction: 0.5
exploration_final_eps: 0.1
