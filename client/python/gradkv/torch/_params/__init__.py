"""Which parameters there are, how each is trained, and its key in the store."""
