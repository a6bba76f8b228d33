"""Classifying a text or a pair of texts."""
