# Sweeps a script as it is. From the repository's root: sweep start configs/argparse_script.yaml
command: >
  python configs/argparse_script.py --lr {lr} --width {width}
  --batch-size {micro_batch} --accumulate {grad_accum} --out {trial_dir}
metric: {name: val_loss, step: epoch, reduce: best}
micro_batch_of: batch_size  # After running out of memory: smaller batches, more of them a step.
pruner: median
n_trials: 20
env: {OMP_NUM_THREADS: 1}  # More threads only slow down a model this small.
space:
  lr: {low: 1e-4, high: 1e-1, log: true}
  width: {low: 16, high: 256, log: true}
  batch_size: [32, 64, 128]
