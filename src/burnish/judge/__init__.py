"""The one judge: inputs, comparison, timing and isolation. It knows nothing of how candidates are made."""
