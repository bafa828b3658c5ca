"""Running layouts on an unmodified transformers model, and reading its tokenizer."""
