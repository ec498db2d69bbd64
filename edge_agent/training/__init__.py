"""Everything that touches the user's model. It runs in worker processes only."""
