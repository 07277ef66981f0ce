"""A scheduler and an executor behind HTTP."""
