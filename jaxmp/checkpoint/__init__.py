"""Saving and restoring Orbax checkpoints, which do not depend on the mesh."""
