"""Each API as its most tolerant server speaks it. A maker's rules go in a subclass."""
