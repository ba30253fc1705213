"""Closing and exiting while a round is open, and threads that share a worker."""

import signal

from support.backends import on, on_each_backend


@on_each_backend
def test_an_uncaught_exception_ends_the_process_though_a_push_is_open(launcher):
    crasher, busy = launcher.start(2)
    crasher.call("push")
    crasher.send("crash")
    assert crasher.exit() == 1  # Long before its timeout.
    busy.send("step")
    busy.expect_error("cancelled", "rank 0", '"w"')


@on("local")
def test_a_blocked_daemon_thread_does_not_hold_up_the_exit(launcher):
    leaver, _ = launcher.start(2)
    leaver.call("in_thread", name="step", after_s=0.05)
    assert not leaver.has_replied(0.3)
    assert leaver.exit() == 0


@on("local")
def test_close_in_a_signal_handler_ends_the_blocked_call(launcher):
    waiter, _ = launcher.start(2)
    waiter.call("close_on_sigterm")
    waiter.send("step")
    waiter.expect_blocked()
    waiter.signal(signal.SIGTERM)
    for _ in ("close", "step"):
        waiter.expect_error("cancelled", "rank 0")


@on_each_backend
def test_a_second_close_waits_for_the_first(launcher):
    closer, late = launcher.start(2)
    closer.call("push")
    closer.call("in_thread", name="close", after_s=0.05)
    assert not closer.has_replied(0.3)
    closer.send("close")
    closer.expect_blocked()
    assert late.call("step") == [4]
    assert [closer.result(), closer.result()] == [None, None]


@on("local")
def test_another_threads_barrier_holds_up_neither_a_schedule_nor_ctrl_c(launcher):
    worker, _ = launcher.start(2)
    worker.call("in_thread", name="barrier", after_s=0.05)
    assert not worker.has_replied(0.3)
    worker.call("set_lr", lr=0.5)
    worker.send("barrier")
    worker.expect_blocked()
    worker.signal(signal.SIGINT)
    worker.expect_error("KeyboardInterrupt")


def test_a_thread_that_cannot_start_fails_the_store_and_says_why(launcher):
    starved, other = launcher.start(2)
    starved.call("leave_no_room_for_a_thread")
    starved.send("step", wait=False)
    starved.expect_error("resource_exhausted", "thread", "ulimit")
    other.send("step")
    other.expect_error("resource_exhausted", "rank 0")
    assert starved.exit() == 0
