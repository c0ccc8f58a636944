"""What every rank does at its leader's order: steps and transfers, on its share of the model and the state."""
