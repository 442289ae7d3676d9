"""Where jobs run: on a lab's cluster, or on this computer."""
