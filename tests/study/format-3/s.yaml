command: python train.py {kind} {x} {half} {epochs} --seed {seed}
metric: {name: loss, step: epoch}
dir: study
seed: 0
budget: 4x
max_step: epochs
n_trials: 6
compare: kind
confirm: {seeds: 2}
space:
  kind: [old, new]
  x: {low: 0.0, high: 1.0}
  epochs: [8]
derived: {half: x / 2}
require: [x > 0.1]
defaults: {kind: old, x: 0.5, epochs: 8}
enqueue:
  - {kind: new, x: 0.25}
  - {kind: old, x: 0.75}
  - {kind: new, x: 0.875}
  - {kind: old, x: 0.625}
  - {kind: new, x: 0.375}
  - {kind: old, x: 0.9375}
  - {kind: new, x: 0.8125}
