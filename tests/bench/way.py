"""What a worker needs of a way of doing the work."""


class Way:
    """Made from its settings and a task, which has `rank`, `workers`, and the work's terms."""

    def prepare(self):
        """Stands for backward, and is not timed."""

    def step(self):
        raise NotImplementedError

    def check(self, steps):
        """Raises unless the weights are the reference's after that many steps."""
        raise NotImplementedError

    def close(self):
        pass
