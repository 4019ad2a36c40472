"""The serving layer, measured apart from any model: its tokens cost nothing."""
