# Recovery from running out of memory, and skipping what cannot fit. Needs no GPU.
objective: recovery.py:objective
n_trials: 6
seed: 0
gpus: none
trial_memory: 100MiB  # plays the part of a small GPU
memory_grows_with: [batch_size, length]
space:
  batch_size: [2, 8, 32, 64]
  length: [128, 512, 8192]
  lr: {low: 1e-3, high: 1e-1, log: true}
enqueue:
  - {batch_size: 32, length: 512}  # fits on a lower rung
  - {batch_size: 64, length: 512}  # starts below the rungs that failed
  - {batch_size: 2, length: 8192}  # fits on no rung
  - {batch_size: 8, length: 8192}  # is skipped
