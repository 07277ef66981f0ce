"""Pages of the cache, and who may touch them. Knows nothing of the model's maths or of HTTP."""
