# Is plain SGD as good as AdamW on the small GPT, once each has its own learning rate?
#   sweep start configs/compare_optimizers.yaml
objective: quickstart.py:objective
compare: optimizer
space:
  optimizer: [AdamW, SGD]  # The first is the baseline.
  lr: {low: 1e-4, high: 10, log: true}
  width: [32]
  layers: [1]
budget: 16x  # Eight trainings for each. Then the best of each runs on five fresh seeds.
max_step: 8
n_jobs: auto
env: {OMP_NUM_THREADS: 1}  # On a CPU, a model this small gains little from more threads.
