"""The loop that owns the study, and the pure decisions that it carries out."""
