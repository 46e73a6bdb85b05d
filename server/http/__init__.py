"""The HTTP server: routes, access, the log, and a server's life."""
