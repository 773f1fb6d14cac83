"""The nouns that every other package shares: problems, candidates, verdicts, plans and devices."""
