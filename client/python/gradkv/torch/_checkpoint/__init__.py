"""The optimizer's state, and saving and loading it."""
