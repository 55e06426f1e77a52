"""Measuring convolt against its peers and the hardware."""
