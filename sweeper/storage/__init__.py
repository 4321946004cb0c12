"""All that wraps, stands in for or reaches into Optuna's storages, and its other private names."""
