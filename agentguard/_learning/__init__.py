"""The predictor as a service: one for each store, kept current in the background."""
