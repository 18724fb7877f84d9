"""Running transformers models so that shared tokens are computed once: the tree, its attention and its cache."""
