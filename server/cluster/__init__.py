"""Disaggregated serving, outside the actors: the router's file and runtime, and both ends of its links."""
