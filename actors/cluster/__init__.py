"""Several servers as one: the router, its links to the servers, and the transfers of blocks between them."""
