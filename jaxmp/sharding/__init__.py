"""Meshes, logical axes, and where arrays live."""
