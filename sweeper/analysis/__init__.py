"""What a study says: its best trials, its verdict and its advice. Views only show it."""
