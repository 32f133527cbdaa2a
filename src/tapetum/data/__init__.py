"""Rows into prompts."""
