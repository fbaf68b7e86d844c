"""One HTML page that shows a run and opens offline."""
