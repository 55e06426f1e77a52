"""Plans for convolutions."""
