"""The actors, and the channels and processes between them."""
