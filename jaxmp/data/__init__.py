"""Reading users' files: settings, text, tables and tokenizers."""
