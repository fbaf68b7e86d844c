"""Schedulers, one algorithm a file: values in, decisions out."""
