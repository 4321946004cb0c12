# A W&B sweep file. It needs the wandb package, but no account: sweep start configs/wandb_sweep.yaml
program: wandb_train.py
method: bayes
metric:
  name: val/accuracy
  goal: maximize
run_cap: 20
early_terminate:
  type: hyperband
  min_iter: 3
parameters:
  width:
    distribution: q_log_uniform_values
    min: 16
    max: 256
    q: 16
  optimizer:
    parameters:
      name:
        values: [adam, sgd]
      lr:
        distribution: log_uniform_values
        min: 1e-4
        max: 1e-1
