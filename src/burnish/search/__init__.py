"""Proposes candidates for a problem, and spends the judge's time on the likeliest."""
