"""PyTorch checkpoints in and out, without PyTorch: tensor files, then layouts, then name maps."""
