objective: train.py:objective
dir: study
seed: 0
n_trials: 2
space: {x: {low: 0.0, high: 1.0}}
defaults: {x: 0.75}
enqueue: [{x: 0.25}]
confirm: {top: 1, seeds: 3}
