"""Runs attempts on a Ray cluster.

The driver reserves resources with placement groups, and keeps one agent, a Ray actor, on each node in use.
An agent relays to its host, a plain process that runs the local executor.
"""
