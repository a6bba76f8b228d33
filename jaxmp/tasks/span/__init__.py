"""T5's pretraining objective: restoring corrupted spans."""
