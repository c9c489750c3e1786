"""What a run gives back: its scores, the verdict on them, the exported model and its card."""
