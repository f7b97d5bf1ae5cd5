"""CuPy's devices, streams and events, and what it keeps of them, on the emulator's driver."""

from types import SimpleNamespace

from tests.emulator.driver import LEGACY, PER_THREAD, Driver, Queue


class CupyDriver(Driver):
    def __init__(self, devices: int, per_thread_default_stream: bool) -> None:
        super().__init__(devices)
        self.default_handle = PER_THREAD if per_thread_default_stream else LEGACY
        default = Stream.from_handle(PER_THREAD if per_thread_default_stream else 0)
        self.streams = [default] * devices
        self.stream_stacks = [[default] for _ in range(devices)]
        self.allocator = None

    @property
    def queue(self) -> Queue:
        """Where CuPy puts work. It turns the handle 0 into whichever default stream is set."""
        return self.queue_of(self.streams[self.device].ptr or self.default_handle)


class Event:
    def __init__(self, block=False, disable_timing=False) -> None:
        self.recorded = None

    @property
    def done(self) -> bool:
        Driver.active.queue.refuse_capture("asking for an event")
        return self.recorded.is_done()


class Stream:
    def __init__(self, non_blocking: bool = False) -> None:
        self.ptr = Driver.active.create_stream(not non_blocking)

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
        return Driver.active.queue_of(self.ptr)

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
        self.queue.synchronize()

    def record(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.recorded = self.queue.record()
        return event

    def wait_event(self, event: Event) -> None:
        self.queue.wait_event(event.recorded)

    def is_capturing(self) -> bool:
        return bool(self.queue.capture(spoils=False))

    def begin_capture(self) -> None:
        self.queue.begin_capture()

    def end_capture(self) -> SimpleNamespace:
        graph = self.queue.end_capture()
        return SimpleNamespace(launch=lambda: Driver.active.queue.replay(graph))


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
        Driver.active.synchronize(self.id)
