"""What is stored: the study folder, the Optuna storage and the trials' records."""
