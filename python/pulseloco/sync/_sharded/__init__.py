"""Publishes weights that several ranks share, or one rank's in the background. It needs PyTorch."""
