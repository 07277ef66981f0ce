"""What the gateway and the workers say to each other, whether over HTTP or in one process."""
