"""Readings of a run: the best trial, mean curves, schedules and diagnoses."""
