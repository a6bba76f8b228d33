"""Dense matmuls: `api` for many tokens, and `few_tokens` for a decoding step."""
