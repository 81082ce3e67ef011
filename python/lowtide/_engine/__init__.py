"""Budgets and checkpoints: what connects the tape to a training step."""
