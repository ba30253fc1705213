"""The worker processes of one job, which a test drives by commands. See scripted_worker.py."""

import contextlib
import json
import os
import signal
import sys
import time
import uuid

from support.processes import HANG_TIMEOUT_S, Child, state_of
from support.servers import Server, addresses, await_nothing_held

SCRIPTED_WORKER = "support.scripted_worker"
NOTICE_S = 2  # The promise: a fault is reported on the other ranks within this time.
TOKEN = {"GRADKV_TOKEN": uuid.uuid4().hex}  # Or a server would keep one in the home folder.


class Worker(Child):
    """A process that runs the commands of `module`."""

    def __init__(self, module, wrapper, variables, reply_timeout_s):
        env = {"OPENBLAS_NUM_THREADS": "1"} | variables
        super().__init__(sys.executable, "-m", module, env=env, prefix=wrapper)
        self._reply_timeout_s = reply_timeout_s
        self.unanswered = 1  # It says when it is ready.

    def send(self, command, **arguments):
        self.unanswered += 1
        self.write_line(json.dumps([command, arguments]))

    has_replied = Child.has_output

    def reply(self):
        assert self.has_replied(self._reply_timeout_s), "the worker hangs"
        line = self.read_line()
        assert line, f"the worker ended with status {self.process.wait(HANG_TIMEOUT_S)}"
        self.unanswered -= 1
        return json.loads(line)

    def result(self):
        reply = self.reply()
        assert "value" in reply, reply
        return reply["value"]

    def call(self, command, **arguments):
        self.send(command, **arguments)
        return self.result()

    def expect_error(self, code, *phrases, by=None):
        """`by` is a deadline on the monotonic clock, which processes share."""
        reply = self.reply()
        assert reply.get("code") == code, reply
        for phrase in phrases:
            assert phrase in reply["message"], reply
        assert by is None or reply["time"] <= by, f"{reply['time'] - by:.1f} s late"
        return reply

    def expect_blocked(self):
        assert not self.has_replied(0.2), self.reply()

    def signal(self, number):
        """Returns the time by which others must have noticed. A killed worker stays a zombie."""
        deadline = time.monotonic() + NOTICE_S
        os.kill(self.process.pid, number)
        if number in (signal.SIGKILL, signal.SIGSTOP):
            os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        return deadline

    def kill(self):
        return self.signal(signal.SIGKILL)

    def thaw(self):
        """For a worker that has said that it is about to freeze itself."""
        os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        self.signal(signal.SIGCONT)

    def is_listening(self):
        alive = self.process.poll() is None and state_of(self.process.pid) not in "TZ"
        return alive and not self.process.stdin.closed and self.unanswered <= 0


def call_all(workers, command, **arguments):
    for worker in workers:
        worker.send(command, **arguments)
    return [worker.result() for worker in workers]


def inject(workers, fault):
    """Arms an `injection.Fault`. Returns its worker, which says "struck" when it strikes."""
    victim = workers[fault.rank]
    victim.call("arm", **fault._asdict())
    return victim


class Launcher:
    """Starts a test's workers, and kills them at its end. `options` are defaults for `create`."""

    module = SCRIPTED_WORKER
    reply_timeout_s = HANG_TIMEOUT_S

    def __init__(self, **options):
        self.options = options
        self.job = f"faults-{uuid.uuid4().hex}"
        self._children = []

    def spawn(self, count, wrapper=(), variables=None):
        """Workers that have no store yet. `wrapper` is a command that ends by running another."""
        workers = [
            Worker(self.module, wrapper, variables or {}, self.reply_timeout_s)
            for _ in range(count)
        ]
        self._children += workers
        assert [worker.result() for worker in workers] == ["ready"] * count
        return workers

    def send_create(self, worker, rank, world_size, **options):
        options = {"job": self.job, "name": "store", "timeout": 60, **self.options, **options}
        worker.send("create", rank=rank, world_size=world_size, **options)

    def join(self, workers, **options):
        for rank, worker in enumerate(workers):
            self.send_create(worker, rank, len(workers), **options)
        for worker in workers:
            worker.result()
        return workers

    def start(self, count, wrapper=(), variables=None, **options):
        """Workers of one store that have finished one round."""
        workers = self.join(self.spawn(count, wrapper, variables), **options)
        call_all(workers, "init")
        assert call_all(workers, "step") == [[count]] * count
        return workers

    def close(self):
        for child in self._children:
            child.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def launcher_on(*servers, **options):
    return Launcher(type="distributed", servers=addresses(servers), **options)


class ReusingLauncher(Launcher):
    """Takes workers from `idle`, and puts back those that it leaves as good as new.

    Starting Python is most of a test's time.
    """

    MOST_IDLE_S = 60  # Well within a scripted worker's lifetime.
    RESET_S = 2

    def __init__(self, idle, **options):
        super().__init__(**options)
        self._idle = idle
        self._plain = []

    def spawn(self, count, wrapper=(), variables=None):
        if wrapper or variables:
            return super().spawn(count, wrapper, variables)
        workers = []
        while self._idle and len(workers) < count:
            worker, since = self._idle.pop()
            self._children.append(worker)
            if time.monotonic() - since < self.MOST_IDLE_S:
                workers.append(worker)
        workers += super().spawn(count - len(workers))
        self._plain += workers
        return workers

    def close(self):
        asked = [worker for worker in self._plain if worker.is_listening()]
        others = [worker for worker in self._children if worker not in asked]
        for worker in others:
            worker.process.kill()  # First, so that nobody waits for it.
        for worker in asked:
            with contextlib.suppress(BrokenPipeError):
                worker.send("reset")
        for worker in asked:
            line = worker.read_line(self.RESET_S)
            if line and json.loads(line).get("value") == "as new":
                self._children.remove(worker)
                self._idle.append((worker, time.monotonic()))
        super().close()


class RestartableJob(Launcher):
    """Workers that run `module` in the folder `home`, and servers if the backend needs them.

    Each has a process group of its own, which shows any child that outlives it.
    """

    reply_timeout_s = 240  # One command may be thousands of rounds.

    def __init__(self, backend, home, workers, servers=2, module=SCRIPTED_WORKER):
        super().__init__(type=backend, timeout=600)
        self.module, self._home = module, str(home)
        self._env = {"HOME": self._home, "TMPDIR": self._home, **TOKEN}
        try:
            self.workers = self._new_workers(workers)
            self.servers = [self._new_server() for _ in range(servers * (backend == "distributed"))]
        except BaseException:
            self.close()
            raise

    def _new_workers(self, count):
        wrapper = ("setsid", "env", "--chdir", self._home)
        return self.spawn(count, wrapper, self._env | {"GRADKV_LOG": "error"})

    def _new_server(self):
        self._children.append(server := Server(env=self._env, prefix=["setsid"]))
        return server

    def create_store(self, **options):
        """Every attempt has the same name, as under torchrun."""
        if self.servers:
            options["servers"] = addresses(self.servers)
        for rank, worker in enumerate(self.workers):
            devices = [f"emu:{rank}"] if self.options["type"] == "device" else None
            self.send_create(worker, rank, len(self.workers), devices=devices, **options)
        for worker in self.workers:
            worker.result()

    def replace(self, dead):
        dead.close()
        if dead in self.servers:
            self.servers[self.servers.index(dead)] = self._new_server()
        else:
            self.workers[self.workers.index(dead)] = self._new_workers(1)[0]

    def await_empty_servers(self):
        for server in self.servers:
            await_nothing_held(server)
