"""Disaggregated serving, outside the actors: who a peer is, tickets, the handshake, and the router's own runtime."""
