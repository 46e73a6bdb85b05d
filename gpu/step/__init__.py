"""One step on a device: its batch, its forward pass and its sampling."""
