"""The gateway and the prefill and decode workers."""
