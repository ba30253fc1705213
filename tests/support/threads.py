"""The ranks of a job as threads of the test's own process."""

import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor

import gradkv
from support.processes import HANG_TIMEOUT_S
from support.servers import addresses


def on_each(items, call):
    """Calls `call` on all of `items` at once, as collective calls need. Returns the results."""
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(call, items))


def _store_factory(backend, workers, options):
    """Makes one rank's store of a new job. `devices` may be a function of the rank."""
    options = {"job": uuid.uuid4().hex, "timeout": HANG_TIMEOUT_S, **options}
    devices = options.pop("devices", None)

    def create(rank):
        own = devices(rank) if callable(devices) else devices
        return gradkv.create(backend, rank=rank, world_size=workers, devices=own, **options)

    return create


class ThreadedJob:
    """The stores of a new job. Each rank has a thread of its own."""

    def __init__(self, backend, workers, **options):
        self._threads = [ThreadPoolExecutor(1) for _ in range(workers)]
        self.stores = range(workers)
        self.stores = self.each(_store_factory(backend, workers, options))

    def start(self, call, *arguments):
        pairs = zip(self._threads, self.stores, strict=True)
        return [thread.submit(call, kv, *arguments) for thread, kv in pairs]

    def each(self, call, *arguments):
        """Runs `call(kv, *arguments)` on all ranks at once. Returns the results by rank."""
        return [future.result() for future in self.start(call, *arguments)]

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        try:
            self.each(lambda kv: kv.__exit__(*failure))
        finally:
            for thread in self._threads:
                thread.shutdown()


@contextlib.contextmanager
def stores_of(backend, workers, **options):
    """The stores of a new job, by rank, for a test that orders their calls itself."""
    with ThreadedJob(backend, workers, **options) as job:
        yield job.stores


def job_on(*servers, workers=1, name="main", **options):
    """The same, on these servers."""
    return stores_of("distributed", workers, servers=addresses(servers), name=name, **options)


def on_each_worker(workers, body, **options):
    """Runs `body(kv)` on each rank of a new `local` job, which then leaves. Returns the results."""
    create = _store_factory("local", workers, options)
    errors = []

    def run(rank):
        with create(rank) as kv:
            try:
                return body(kv)
            except BaseException as error:
                errors.append(error)
                raise

    with ThreadPoolExecutor(workers) as threads:
        futures = [threads.submit(run, rank) for rank in range(workers)]
    if errors:
        raise errors[0]  # The later ones only say that its rank has left.
    return [future.result() for future in futures]
