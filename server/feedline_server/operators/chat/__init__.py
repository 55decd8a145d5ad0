"""The tokenize_chat operator."""
