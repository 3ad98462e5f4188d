"""The views of jitlab's results: text, static HTML and the inspector.

Nothing is imported here, so that the text forms need neither Jupyter nor torch.
"""
