"""Stage 2, and the batches that training reads."""
