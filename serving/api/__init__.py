"""The gateway: public APIs over one internal job and event stream, and the workers behind it."""
