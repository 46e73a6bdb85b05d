"""Beam search, in front of the scheduler."""
