"""What ranks do together in `backward` and in `step`."""
