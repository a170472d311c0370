"""Lookups and their backward passes."""
