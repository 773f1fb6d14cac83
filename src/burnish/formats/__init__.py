"""Problem files, as their users have them."""

from burnish.formats.detect import tasks

__all__ = ["tasks"]
