# Recovery from running out of memory, and skipping what cannot fit. Needs no GPU.
objective: recovery.py:objective
n_trials: 12
seed: 0
gpus: none
trial_memory: 300MB  # plays the part of a small GPU
memory_grows_with: [batch_size, length]
space:
  batch_size: [2, 8, 32]
  length: [256, 1024, 4096]
  lr: {low: 1e-3, high: 1e-1, log: true}
enqueue:
  - {batch_size: 8, length: 1024}   # fits on a lower rung
  - {batch_size: 32, length: 1024}  # starts on that rung
  - {batch_size: 2, length: 4096}   # fits on no rung
  - {batch_size: 8, length: 4096}   # is skipped
