"""Capture, explain and measure `torch.compile`. Nothing here needs Jupyter."""
