"""Model families. Each has one file, which `registry.py` names. A forward pass never branches on data."""
