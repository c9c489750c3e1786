"""The machine, its devices, its disk and the other processes."""
