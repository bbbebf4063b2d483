"""Stage 0, and a reader for each form that a corpus comes in."""
