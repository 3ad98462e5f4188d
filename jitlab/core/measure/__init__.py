"""check, bench and profile: is it right, is it faster, and where does the time go."""
