"""tunefork: a hyperparameter tuner with Ray Tune's API."""
