"""Searchers, one algorithm a file."""
