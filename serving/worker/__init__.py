"""The HTTP shell around an engine that has one role."""
