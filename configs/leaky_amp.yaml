# An objective that leaks every model that it trains, and still runs in constant memory.
#   sweep start configs/leaky_amp.yaml
# To see the leak itself, under plain Optuna and under Sweeper:
#   python configs/leaky_amp_side_by_side.py
objective: leaky_amp.py:objective
n_trials: 10
seed: 0
