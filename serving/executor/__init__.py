"""Runs a scheduler's commands on a mesh."""
