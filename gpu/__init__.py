"""All that touches tensors, on any device. Only the runner's process imports this."""
