"""The operators on a GPU: their plans, and the cache that launches them. This needs Triton."""
