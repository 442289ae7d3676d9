"""The model server: the gate, and the engine behind it."""
