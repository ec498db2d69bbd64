"""Models and updates as few bytes."""
