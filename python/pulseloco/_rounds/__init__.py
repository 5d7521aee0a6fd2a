"""Communicators, their rounds and settings, and updates. Nothing here imports PyTorch."""
