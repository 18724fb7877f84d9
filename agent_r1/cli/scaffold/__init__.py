"""Writing a new recipe, and trying one without training."""
