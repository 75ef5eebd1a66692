defaults:
  - dqn
  - _self_

# recipe.n_steps sets the length for the algos that have n-step returns, and leaves the others at 1.
n_steps: ${oc.select:recipe.n_steps,3}
