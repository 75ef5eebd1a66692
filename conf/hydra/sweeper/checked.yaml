_target_: sb3_qext.experiments.sweep.plugins.CheckedSweeper
params: {}
studies: {}
