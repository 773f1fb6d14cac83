"""Problem files, as their users have them."""
