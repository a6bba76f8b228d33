"""Generating a target from a source, or the answers in a chat."""
