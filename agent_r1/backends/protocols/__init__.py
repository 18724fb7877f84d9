"""What the loop asks of a model, whichever back end serves it."""
