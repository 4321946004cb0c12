"""The models of a study's results, and the draws and the warm start that rest on them."""
