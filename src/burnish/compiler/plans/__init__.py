"""Saving a result as a folder, and making it again from one."""
