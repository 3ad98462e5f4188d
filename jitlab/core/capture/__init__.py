"""Turns what Dynamo, AOTAutograd and Inductor do into a report."""
