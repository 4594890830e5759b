"""The Decision Transformer, its actors, and the wrapper that acts with them."""
