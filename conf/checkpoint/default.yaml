# Env steps between two checkpoints. null limits checkpointing to 2% of the run's wall time.
every: null
# false for an env whose state is outside its attributes. A resumed run then starts a new episode.
save_env: true
