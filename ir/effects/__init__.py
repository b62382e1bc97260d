"""What nodes do beside computing their outputs, and the order that follows from it."""
