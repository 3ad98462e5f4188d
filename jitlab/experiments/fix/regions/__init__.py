"""Moves any lines out of Dynamo's sight: into a constant, or into an operator of their own."""
