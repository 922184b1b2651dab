# From the repository's root: muster submit examples/job.yaml
name: example
script: examples/train.py
args: [--epochs, 5]
nproc_per_node: 2
max_restarts: 1
time: 1:30:00
output: example-%j.log
env:
  OMP_NUM_THREADS: 2
