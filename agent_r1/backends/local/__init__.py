"""The back end for one CPU or one GPU: transformers models, with every shared token computed once."""
