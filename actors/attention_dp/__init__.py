"""Attention data parallelism: a scheduler and a cache for each rank, whose plans run in lockstep."""
