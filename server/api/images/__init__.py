"""From what a message says of an image to the image's file. Only the places that the operator allows are read."""
