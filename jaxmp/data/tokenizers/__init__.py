"""Tokenizers: a vocabulary from a file, plus the special tokens and prompts of a model family."""
