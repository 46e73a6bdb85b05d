"""A model on several devices: who the ranks are, what each one reads, and what passes between them."""
