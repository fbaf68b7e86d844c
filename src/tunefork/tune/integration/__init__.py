"""Ray Tune's module paths for other libraries."""
