"""Disaggregated serving, outside the actors: the router's runtime, and both ends of its links."""
