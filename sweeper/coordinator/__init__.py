"""The coordinator: one loop that owns the study, and the decisions that it carries out."""
