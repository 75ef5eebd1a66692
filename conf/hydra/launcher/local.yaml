_target_: sb3_qext.experiments.sweep.plugins.LocalLauncher
# The number of parallel jobs. null is the number of cores divided by `threads`.
n_jobs: null
