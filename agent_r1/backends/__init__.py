"""Back ends give the one training loop a sampler and learners."""
