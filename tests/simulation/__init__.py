"""The production actors on a mock clock, with seeded delays and faults, and a stand-in for the model."""
