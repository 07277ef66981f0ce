"""The engine: a model on a mesh, with the schedulers of one role or both. It knows no HTTP."""
