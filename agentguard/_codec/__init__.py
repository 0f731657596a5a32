"""Exact values as bytes, with no pickle."""
