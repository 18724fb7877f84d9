"""Settings: a typed schema, Hydra groups for algorithm and profile, and a base.yaml per recipe."""
