# Each trial trains on two ranks with DistributedDataParallel: over NCCL if it has a GPU for
# each rank, and over gloo on the CPU. On a machine with one GPU, add `--set gpus=none`.
#   sweep start configs/ddp.yaml
objective: ddp.py:objective
ranks_per_trial: 2
direction: maximize
n_trials: 12
seed: 0
pruner: {name: median, n_startup_trials: 3}
space:
  lr: {low: 1e-3, high: 1, log: true}
  width: [16, 64, 256]
