"""Sampling on vLLM: what verl's replicas and a plain server have in common, and that server."""
