"""Where attempts run: on this machine, on a Ray cluster, or on a simulated clock."""
