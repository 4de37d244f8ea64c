"""Distance losses and regularisers."""
