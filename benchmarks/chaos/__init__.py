"""Random faults against real processes, with a checker that shares no code with the product."""
