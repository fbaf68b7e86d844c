"""Runs each attempt in a fresh process on this machine."""
