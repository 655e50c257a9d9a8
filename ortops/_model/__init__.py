"""A model's folder: its graph, weights, tokenizer, stop tokens and context length."""
