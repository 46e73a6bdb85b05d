"""The HTTP server. Each API is a thin translation to one request type and one stream of deltas."""
