"""Work on problem files: one at a time, or many with their results in a file."""
