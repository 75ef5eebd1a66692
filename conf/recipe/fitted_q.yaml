# random, the path of an .npz file, or the id of a local Minari dataset.
dataset: random
random_steps: 20000
gamma: 0.99
