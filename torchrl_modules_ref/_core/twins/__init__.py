"""One network on other tensors: targets, an ensemble's further members, and frozen networks."""
