"""Which weights a run trains, and what it adds to the base."""
