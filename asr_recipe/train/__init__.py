"""Training: stage 4, and the averaging of stage 5."""
