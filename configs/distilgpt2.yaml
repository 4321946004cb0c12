# Fine-tunes distilgpt2 with the transformers Trainer, in fp16 if there is a GPU.
# It needs `pip install transformers accelerate`, and downloads the model (350 MB) once.
#   sweep start configs/distilgpt2.yaml
# It is sized for a GPU. On a CPU, add `--n-trials 1 --set objective_args.steps=2`.
objective: distilgpt2.py:objective
objective_args:
  model_name: distilbert/distilgpt2
  text_file: null                  # your own text; without one, Python's reference manual
  steps: 60
n_trials: 12
seed: 0
pruner: {name: median, n_startup_trials: 3}
keep_best: 1                       # a checkpoint with its optimizer takes 1 GB
memory_grows_with: [batch_size, block_size]
space:
  lr: {low: 1e-5, high: 1e-3, log: true}
  batch_size: [4, 8, 16]
  block_size: [64, 128, 256]
