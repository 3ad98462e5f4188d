"""Keeps a few of a program's calls into compiled code, so that trials can make them again."""
