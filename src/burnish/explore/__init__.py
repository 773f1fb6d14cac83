"""`burnish search`: one loop that proposes, judges, remembers and chooses, and the parts that vary in it."""
