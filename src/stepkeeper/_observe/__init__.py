"""What a run shows of itself: metrics, progress, and the records in its folder."""
