"""The arithmetic of a step, behind one interface."""
