"""Searches. They return integers, and are never differentiated."""
