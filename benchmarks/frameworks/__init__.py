"""Four small jobs in which a framework owns the loop, and what recording them costs."""
