# Env steps between two points of the learning curve.
every: 5000
# Episodes per point. 0 disables evaluation.
episodes: 10
# Episodes of the final evaluation, on seeds that the learning curve does not use.
final_episodes: 50
# Additional episodes per point, which compare the predicted Q-value with the discounted return.
bias_episodes: 0
epsilon: 0.0
max_episode_steps: 27000
# Episodes that run in parallel, with one batched forward pass.
n_envs: 1
# Overrides env.kwargs for evaluation.
env_kwargs: {}
# Env steps between two videos of an episode, in the run directory and in W&B. 0 disables videos.
video_every: 0
# A video ends after this many steps.
video_steps: 2000
