command: python train.py {x} {half}
metric: {name: loss, step: epoch}
dir: study
seed: 0
budget: 6x
max_step: 8
n_trials: 4
space: {x: {low: 0.0, high: 1.0}}
derived: {half: x / 2}
require: [x > 0.1]
defaults: {x: 0.5}
enqueue: [{x: 0.25}, {x: 0.75}, {x: 0.875}]
