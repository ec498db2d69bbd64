"""Work that needs torch or much memory, done in a short-lived process of low priority."""
