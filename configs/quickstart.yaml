# Tunes a small GPT in fp16, on a GPU if there is one. It downloads nothing.
#   sweep start configs/quickstart.yaml
objective: quickstart.py:objective
direction: minimize
n_trials: 16
seed: 0
sampler: {name: tpe, n_startup_trials: 8}
pruner: {name: median, n_startup_trials: 8, n_warmup_steps: 1}
env: {OMP_NUM_THREADS: 1}  # On a CPU, a model this small gains little from more threads.
