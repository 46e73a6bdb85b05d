"""What the actors say to each other, and the rules they share. Plain data: no trio, no torch."""
