"""What Burnish remembers between runs."""
