"""Make and remake surfaces."""
