"""A runner that is several processes, on this host or on a Ray cluster."""
