"""A task's containers, from its Dockerfile or compose file, as system sessions. Harbor and Inspect share this."""
