"""The figures of a run, as plain Plotly JSON: the page and `tunefork.plots` draw the same ones."""
