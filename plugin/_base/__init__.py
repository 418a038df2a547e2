"""Shapes, chips, limits and settings, which all other folders use."""
