"""From files to a model on a mesh."""
