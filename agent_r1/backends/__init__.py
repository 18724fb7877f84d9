"""Back ends, each of which gives the training loop a sampler and learners."""
