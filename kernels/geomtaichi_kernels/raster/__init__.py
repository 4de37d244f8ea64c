"""Which face each pixel sees."""
