"""Getting the user's objective, and the state that it relies on, to the trials."""
