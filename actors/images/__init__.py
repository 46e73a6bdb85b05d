"""From the file of an image to the tiles that an encoder reads, which a worker process makes."""
