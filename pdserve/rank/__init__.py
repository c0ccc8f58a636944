"""What every rank does at its leader's order: steps on its share of the model, and transfers of its share of the state."""
