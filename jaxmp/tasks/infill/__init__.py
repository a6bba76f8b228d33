"""GLM's pretraining objective: filling in blanks."""
