"""What people look at: the progress table, plots, the report page and TensorBoard files."""
