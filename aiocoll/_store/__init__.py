"""The key-value store at which ranks meet."""
