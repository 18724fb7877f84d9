"""The interfaces that the training loop uses, whichever back end implements them."""
