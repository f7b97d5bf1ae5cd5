"""Devices, streams, events and graphs. Work runs as late as it may, and memory is freed as early.

Nothing runs until the host waits for it, and then only what it is ordered after. So a missing wait
meets unwritten memory, and memory that was let go too soon is found freed.
"""

import itertools
import threading
from collections import deque
from types import SimpleNamespace

LEGACY, PER_THREAD = 1, 2  # the handles of CUDA's two default streams
QUEUE_DEPTH = 500  # as on a GPU, a host that is this far ahead has to wait


class HostAccess(AssertionError):
    """Something that would involve the host, or that CuPy would refuse."""


class Driver:
    """The state of one `emulated_gpu` block."""

    active: "Driver"

    def __init__(self, devices: int, per_thread_default_stream: bool) -> None:
        self.device, self.host_waits, self.handles = 0, 0, itertools.count(PER_THREAD + 1)
        self.queues = {
            (device, handle): Queue(self, device, is_blocking=handle == PER_THREAD)
            for device in range(devices)
            for handle in (LEGACY, PER_THREAD)
        }
        self.default_handle = PER_THREAD if per_thread_default_stream else LEGACY
        default = Stream.from_handle(PER_THREAD if per_thread_default_stream else 0)
        self.streams = [default] * devices
        self.stream_stacks = [[default] for _ in range(devices)]
        self.allocator, self.lock = None, threading.RLock()

    @property
    def queue(self) -> "Queue":
        """Where CuPy puts work. It turns the handle 0 into whichever default stream is set."""
        return self.queues[self.device, self.streams[self.device].ptr or self.default_handle]

    def finish(self, device: int | None = None) -> None:
        for queue in list(self.queues.values()):
            if device in (None, queue.device):
                queue.run_until(queue.submitted)

    def note_wait(self) -> None:
        if any(queue.captured is not None for queue in self.queues.values()):
            raise HostAccess("a wait of the host cannot be captured")
        self.host_waits += 1


class Queue:
    """What lies behind a stream's handle."""

    def __init__(self, driver: Driver, device: int, is_blocking: bool) -> None:
        self.driver, self.device, self.is_blocking = driver, device, is_blocking
        self.waiting, self.submitted, self.done = deque(), 0, 0
        self.captured: list | None = None

    def submit(self, action, after=()) -> None:
        if self.captured is not None:
            self.captured.append(action)
            return
        self._append(action, after, is_release=False)
        self.run_until(self.submitted - QUEUE_DEPTH)

    def release(self, allocation) -> None:
        """A pool gives freed memory to the next work on the stream that allocated it."""
        self._append(allocation.free, (), is_release=True)

    def refuse_capture(self, what: str) -> None:
        if self.captured is not None:
            raise HostAccess(f"{what} cannot be captured")

    def _append(self, action, after, is_release: bool) -> None:
        legacy = self.driver.queues[self.device, LEGACY]
        if self is legacy:  # it and the blocking streams wait for each other
            others = [x for x in self.driver.queues.values() if x.device == self.device]
            after = [*after, *((x, x.submitted) for x in others if x.is_blocking)]
        elif self.is_blocking:
            after = [*after, (legacy, legacy.submitted)]
        with self.driver.lock:
            self.waiting.append((action, after, is_release))
            self.submitted += 1

    def run_until(self, count: int) -> None:
        with self.driver.lock:
            while self.done < count:
                for queue, needed in self.waiting[0][1]:
                    queue.run_until(needed)
                for queue in list(self.driver.queues.values()):
                    while queue is not self and queue._can_release():
                        queue._run_next()
                self._run_next()

    def _can_release(self) -> bool:
        if not self.waiting:
            return False
        _, after, is_release = self.waiting[0]
        return is_release and all(queue.done >= needed for queue, needed in after)

    def _run_next(self) -> None:
        action = self.waiting.popleft()[0]
        self.done += 1
        try:
            action()
        except AssertionError:  # what comes after a fault would only repeat it
            self.waiting.clear()
            self.done = self.submitted
            raise


class Event:
    def __init__(self, block=False, disable_timing=False) -> None:
        self.queue, self.count = None, 0

    @property
    def done(self) -> bool:
        Driver.active.queue.refuse_capture("asking for an event")
        return self.queue.done >= self.count


class Stream:
    def __init__(self, non_blocking: bool = False) -> None:
        driver = Driver.active
        self.ptr = next(driver.handles)
        driver.queues[driver.device, self.ptr] = Queue(driver, driver.device, not non_blocking)

    @classmethod
    def from_handle(cls, handle: int) -> "Stream":
        stream = cls.__new__(cls)
        stream.ptr = handle
        return stream

    @classmethod
    def from_external(cls, stream) -> "Stream":
        return cls.from_handle(stream.__cuda_stream__()[1])

    @property
    def queue(self) -> Queue:
        key = Driver.active.device, self.ptr or LEGACY
        if key not in Driver.active.queues:
            raise HostAccess("the stream belongs to another device than the current one")
        return Driver.active.queues[key]

    def use(self) -> "Stream":
        Driver.active.streams[self.queue.device] = self
        return self

    def __enter__(self) -> "Stream":
        Driver.active.stream_stacks[self.queue.device].append(self)
        return self.use()

    def __exit__(self, *_) -> None:
        stack = Driver.active.stream_stacks[self.queue.device]
        stack.pop()
        stack[-1].use()  # as in CuPy, this forgets an earlier use()

    def synchronize(self) -> None:
        Driver.active.note_wait()
        self.queue.run_until(self.queue.submitted)

    def record(self, event: Event | None = None) -> Event:
        event = event or Event()
        self.queue.submit(lambda: None)
        event.queue, event.count = self.queue, self.queue.submitted
        return event

    def wait_event(self, event: Event) -> None:
        self.queue.submit(lambda: None, after=[(event.queue, event.count)])

    def is_capturing(self) -> bool:
        return self.queue.captured is not None

    def begin_capture(self) -> None:
        if self.ptr in (0, LEGACY):
            raise HostAccess("the default stream cannot be captured")
        self.queue.captured = []

    def end_capture(self) -> SimpleNamespace:
        actions, self.queue.captured = self.queue.captured, None
        return SimpleNamespace(launch=lambda: [Driver.active.queue.submit(x) for x in actions])


class Device:
    def __init__(self, id: int | None = None) -> None:
        self.id, self.previous = Driver.active.device if id is None else id, []

    def __enter__(self) -> "Device":
        self.previous.append(Driver.active.device)
        Driver.active.device = self.id
        return self

    def __exit__(self, *_) -> None:
        Driver.active.device = self.previous.pop()

    def synchronize(self) -> None:
        Driver.active.note_wait()
        Driver.active.finish(self.id)
