"""The model server: the gate, and the engines behind it."""
