"""Snapshots of training state, and the directory that keeps them."""
