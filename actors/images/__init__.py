"""From the file of an image to the tiles that an encoder reads. It happens in a worker process."""
