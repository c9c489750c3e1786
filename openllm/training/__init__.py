"""The worker. `start` opens the run folder, `job` orders the phases, and `loop` is the step loop."""
