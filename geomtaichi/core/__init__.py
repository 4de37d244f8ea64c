"""What every layer uses: checks, plain torch helpers, and the base of objects that are modules."""
