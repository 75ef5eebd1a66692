# submitit's launcher, configured to requeue a job that reaches its time limit, as it does a preempted job.
defaults:
  - submitit_slurm

cpus_per_task: ${threads}
max_num_timeout: 100
