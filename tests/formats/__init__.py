"""Checkpoints as each format version was first written. Every later release must open them, so none may change."""
