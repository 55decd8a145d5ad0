"""The server's thread pools. No other module creates one.

A `TaskPool` limits *slots*, not threads. A task needs a slot to run, and releases it while it waits, so waiting never
reduces the capacity that is left for other streams:

- Slots go to the task group that has used the least slot time (start-time fair queuing).
- `blocking()`, `TaskLock` and `Task.result` release the slot at once. A monitor thread releases the slot of a task
  that stops using the CPU in any other way, or that runs for `MAX_SLOT_SECONDS`. Such a task still counts against
  its group's limit, so a hung stream occupies a bounded number of threads.
- While all slots are held by tasks that are much longer than a waiting group's, that group gets one extra slot.
"""

import functools
import heapq
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

from feedline_server.runtime.metrics import StreamMetrics, charge_time_to, get_current_label
from feedline_server.runtime.task_context import TaskContext, TaskGroup, current_context, get_context, use_context

#: A group gets an extra slot once no slot has changed owner for this long, or for twice its own task duration.
STARVATION_SECONDS = 0.1
#: A task that runs for longer is presumed to hang, and loses its slot.
MAX_SLOT_SECONDS = 10.0
#: A task that uses less than this fraction of a core is presumed to be waiting, and loses its slot meanwhile.
MIN_CPU_FRACTION = 0.01
#: For each slot, how far a group's slot time may be ahead of the others'. It limits the delay after one long task.
_MAX_LEAD_SECONDS = 0.5
_MONITOR_INTERVAL_SECONDS = 0.05
_IDLE_THREAD_TIMEOUT_SECONDS = 5.0
_PLANNING_SLOTS, _STORE_THREADS = 16, 4
_IO_SLOTS, _IO_SLOTS_PER_GROUP = 256, 64


class Scheduler:
    def __init__(self, thread_count: int) -> None:
        #: For frames, stages, decoding and cache fills. It has --threads slots.
        self.compute = TaskPool("compute", thread_count)
        #: For creating datasets and opening streams, which must not queue behind frames.
        self.planning = TaskPool("planning", _PLANNING_SLOTS)
        #: For writing frames to bulk connections. A task waits for its socket only briefly.
        self.sending = TaskPool("sending", 2 * thread_count, is_io=True)
        #: For commits and other short store operations, which must never wait for a stream.
        self.store: Executor = _StorePool(_STORE_THREADS, "store")

    def close(self) -> None:
        """Waits for the store's tasks only. The threads of the other pools are daemons, and exit when idle."""
        self.store.shutdown()


class Task[T](Future[T]):
    """A function that runs in the submitter's task group, and is charged to the node that submitted it."""

    def __init__(self, pool: TaskPool, function: Callable[[], T]) -> None:
        super().__init__()
        context = get_context()
        self._pool, self.group = pool, context.group
        #: None once the task has started or has been cancelled.
        self.function: Callable[[], T] | None = function
        # An I/O task is not measured. Its waiter is charged instead, so concurrent requests count once.
        timer = None if pool.is_io else context.timer
        self.stream_metrics: StreamMetrics | None = timer and timer.stream_metrics
        self.label: str | None = timer and timer.label

    def cancel(self) -> bool:
        if is_cancelled := super().cancel():
            self.function = None
        return is_cancelled

    def result(self, timeout: float | None = None) -> T:
        """Returns the result, or raises the task's exception. The caller's slot is released while it waits.

        Without a `timeout`, a task that has not started runs on the calling thread. Use `asyncio.wrap_future` on an
        event loop.
        """
        try:
            if not self.done():
                if timeout is None and (function := self._pool.claim_task(self)):
                    self._run_inline(function)
                self.wait(timeout)
            return super().result(0)
        finally:
            self = function = None  # type: ignore[assignment]  # The exception's traceback must not form a cycle.

    def wait(self, timeout: float | None = None) -> bool:
        """Waits without a slot, and returns whether the task is done. It never runs the task."""
        if not self.done():
            label = None if self.stream_metrics else get_current_label()
            with charge_time_to(label), blocking(), suppress(TimeoutError, CancelledError):
                self.exception(timeout)
        return self.done()

    def _run_inline(self, function: Callable[[], T]) -> None:
        try:
            if self._pool.is_io:
                with blocking():
                    self.set_result(function())
            else:
                context = get_context()._replace(deadline=math.inf)
                with use_context(context), charge_time_to(self.label or get_current_label()):
                    self.set_result(function())
        except BaseException as error:
            self.set_exception(error)
            del self  # As in `result`.


class RunningTask:
    """The scheduling state of a task that has a thread."""

    __slots__ = ("cpu_clock", "cpu_sample", "on_tick", "pool", "queue", "resumed", "slot_time", "start_time")

    def __init__(self, pool: TaskPool, queue: _GroupQueue, cpu_clock: int | None) -> None:
        self.pool, self.queue = pool, queue
        #: The clock that shows whether the task is computing: its thread's, unless `use_cpu_clock` has replaced it.
        self.cpu_clock = cpu_clock
        #: The monitor's last reading of it: the clock, the wall time and the CPU time.
        self.cpu_sample: tuple[int, float, float] | None = None
        #: If set, the monitor thread calls it at every interval.
        self.on_tick: Callable[[], None] | None = None
        #: When it started or last returned from `blocking()`, and when it last got a slot.
        self.start_time = self.slot_time = 0.0
        self.resumed: threading.Event

    def is_computing(self, now: float) -> bool:
        """Returns whether the task has used the CPU since the last call. True if that cannot be measured."""
        previous, clock = self.cpu_sample, self.cpu_clock
        if clock is None:
            return True
        try:
            self.cpu_sample = clock, now, (cpu_time := time.clock_gettime(clock))
        except OSError:
            return True
        return not previous or previous[0] != clock or cpu_time - previous[2] >= MIN_CPU_FRACTION * (now - previous[1])


class _GroupQueue:
    """The state of one task group in one pool."""

    __slots__ = ("active_count", "is_ready", "task_seconds", "tasks", "virtual_time")

    def __init__(self) -> None:
        self.tasks: deque[Task[Any]] = deque()
        #: The number of running tasks outside `blocking()`, with or without a slot.
        self.active_count = 0
        #: The slot time that the group has used, on the pool's virtual clock.
        self.virtual_time = 0.0
        #: A decaying maximum of the time for which its tasks hold a slot.
        self.task_seconds = 0.0
        #: Whether it is in the pool's heap.
        self.is_ready = False

    def is_starved(self, wait_seconds: float) -> bool:
        return wait_seconds > max(STARVATION_SECONDS, 2 * self.task_seconds)


class _Worker:
    def __init__(self) -> None:
        #: Released when `assignment` has been set.
        self.wakeup = threading.Lock()
        self.wakeup.acquire()
        self.assignment: tuple[Task[Any], Callable[[], Any], RunningTask] | None = None
        self.cpu_clock: int | None = None


class TaskPool(Executor):
    def __init__(self, name: str, slot_count: int, slots_per_group: int | None = None, is_io: bool = False) -> None:
        """The tasks of an I/O pool are expected to wait, so they keep their slots when they use no CPU."""
        self._name, self.slot_count, self.is_io = name, slot_count, is_io
        self._slot_limit = slot_count
        self._slots_per_group = slots_per_group or slot_count
        self._lock = threading.Lock()
        self._queues: WeakKeyDictionary[TaskGroup, _GroupQueue] = WeakKeyDictionary()
        #: A heap of the groups that have a task to start, by virtual time and then by arrival.
        self._ready: list[tuple[float, int, _GroupQueue]] = []
        self._arrivals, self._virtual_time = itertools.count(), 0.0
        self._active: set[RunningTask] = set()
        #: The active tasks that hold a slot, in the order in which they got it, with the time charged in advance.
        self._slot_holders: dict[RunningTask, float] = {}
        #: The tasks that have left `blocking()` and wait for a slot. They precede new tasks.
        self._resuming: deque[RunningTask] = deque()
        self._idle_workers: list[_Worker] = []
        self._worker_count, self._has_monitor = 0, False

    def submit[T](self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Task[T]:
        """Queues `function(*arguments, **keywords)` in the current task group. It never blocks."""
        task = Task(self, functools.partial(function, *arguments, **keywords) if arguments or keywords else function)
        with self._lock:
            if (queue := self._queues.get(task.group)) is None:
                queue = self._queues[task.group] = _GroupQueue()
            queue.tasks.append(task)
            self._mark_ready(queue)
            self._dispatch()
        return task

    def run_task[T](self, function: Callable[[], T]) -> T:
        """Calls `function` with one of this pool's slots: the caller's if it holds one."""
        if (running_task := get_context().running_task) and running_task.pool is self:
            return function()
        (task := self.submit(function)).wait()
        try:
            return task.result()
        finally:
            del task  # As in `Task.result`.

    def count_busy_slots(self) -> int:
        return len(self._slot_holders)

    def set_slot_limit(self, slot_limit: int) -> None:
        """Starts tasks in only this many of the slots, since other processes are using the rest."""
        with self._lock:
            self._slot_limit = slot_limit
            self._dispatch()

    def claim_task[T](self, task: Task[T]) -> Callable[[], T] | None:
        """Dequeues `task` and returns its function for the caller to run, or None if it has started."""
        with self._lock:
            if function := self._start_future(task):
                self._queues[task.group].tasks.remove(task)
            return function

    def suspend_task(self, running_task: RunningTask) -> None:
        with self._lock:
            self._deactivate(running_task)
            self._dispatch()

    def resume_task(self, running_task: RunningTask) -> None:
        """Waits for a slot. The group's limit does not apply, since its active tasks may be waiting for this one."""
        running_task.resumed = threading.Event()
        with self._lock:
            self._resuming.append(running_task)
            self._dispatch()
        running_task.resumed.wait()

    # The methods from here to `_run_worker` require `_lock`.

    def _dispatch(self) -> None:
        while self._resuming or self._ready:
            if len(self._slot_holders) >= self._slot_limit:
                if not self._grant_extra_slot():
                    return
            elif self._resuming:
                self._resume(self._resuming[0])
            elif self._idle_workers or self._start_worker():
                self._virtual_time, _, queue = heapq.heappop(self._ready)
                self._start_next_task(queue)
            else:
                return

    def _grant_extra_slot(self) -> bool:
        """Starts or resumes a task of a starved group, and returns whether there was one."""
        wait_seconds = time.monotonic() - next(reversed(self._slot_holders)).slot_time
        if wait_seconds <= STARVATION_SECONDS:
            return False
        for running_task in self._resuming:
            if running_task.queue.is_starved(wait_seconds):
                self._resume(running_task)
                return True
        starved = [entry for entry in self._ready if not entry[2].active_count and entry[2].is_starved(wait_seconds)]
        if not starved or not (self._idle_workers or self._start_worker()):
            return False
        self._ready.remove(entry := min(starved))
        heapq.heapify(self._ready)
        self._start_next_task(entry[2])
        return True

    def _mark_ready(self, queue: _GroupQueue) -> None:
        if queue.tasks and not queue.is_ready and queue.active_count < self._slots_per_group:
            # An idle group earns no credit, so it cannot monopolize the pool later.
            lead = min(max(queue.virtual_time - self._virtual_time, 0), _MAX_LEAD_SECONDS * self.slot_count)
            queue.is_ready, queue.virtual_time = True, self._virtual_time + lead
            heapq.heappush(self._ready, (queue.virtual_time, next(self._arrivals), queue))

    def _start_next_task(self, queue: _GroupQueue) -> None:
        queue.is_ready = False
        if queue.tasks and queue.active_count < self._slots_per_group:
            task = queue.tasks.popleft()
            if function := self._start_future(task):
                worker = self._idle_workers.pop()
                self._activate(running_task := RunningTask(self, queue, worker.cpu_clock))
                worker.assignment = task, function, running_task
                worker.wakeup.release()
        self._mark_ready(queue)

    @staticmethod
    def _start_future[T](task: Task[T]) -> Callable[[], T] | None:
        function, task.function = task.function, None
        return function if function and task.set_running_or_notify_cancel() else None

    def _resume(self, running_task: RunningTask) -> None:
        self._resuming.remove(running_task)
        self._activate(running_task)
        running_task.resumed.set()

    def _activate(self, running_task: RunningTask) -> None:
        running_task.start_time, running_task.cpu_sample = time.monotonic(), None
        running_task.queue.active_count += 1
        self._active.add(running_task)
        self._acquire_slot(running_task, running_task.start_time)

    def _deactivate(self, running_task: RunningTask) -> None:
        self._release_slot(running_task, time.monotonic())
        self._active.remove(running_task)
        running_task.queue.active_count -= 1
        self._mark_ready(running_task.queue)

    def _acquire_slot(self, running_task: RunningTask, now: float) -> None:
        """Charges the group an estimate in advance, so that it cannot take every slot before its first task ends."""
        running_task.slot_time = now
        self._slot_holders[running_task] = estimate = running_task.queue.task_seconds
        running_task.queue.virtual_time += estimate

    def _release_slot(self, running_task: RunningTask, now: float) -> None:
        if (estimate := self._slot_holders.pop(running_task, None)) is not None:
            queue, seconds = running_task.queue, now - running_task.slot_time
            queue.virtual_time += seconds - estimate
            queue.task_seconds = max(seconds, 0.9 * queue.task_seconds)

    def _start_worker(self) -> bool:
        """Adds an idle worker. If the system refuses another thread, tasks stay queued until a worker is free."""
        worker = _Worker()
        thread = threading.Thread(target=self._run_worker, args=(worker,), name=self._name, daemon=True)
        try:
            if not self._has_monitor:
                threading.Thread(target=self._run_monitor, name=f"{self._name}-monitor", daemon=True).start()
                self._has_monitor = True
            thread.start()
        except RuntimeError:
            return False
        if not self.is_io:
            with suppress(AttributeError, OSError):  # Not every system has per-thread clocks.
                worker.cpu_clock = time.pthread_getcpuclockid(thread.ident or 0)
        self._worker_count += 1
        self._idle_workers.append(worker)
        return True

    def _run_worker(self, worker: _Worker) -> None:
        while True:
            if worker.wakeup.acquire(timeout=_IDLE_THREAD_TIMEOUT_SECONDS):
                self._run_assignment(worker)
                continue
            with self._lock:
                if worker.assignment is None:
                    self._idle_workers.remove(worker)
                    self._worker_count -= 1
                    return

    def _run_assignment(self, worker: _Worker) -> None:
        assert worker.assignment is not None
        (task, function, running_task), worker.assignment = worker.assignment, None
        token = current_context.set(TaskContext(task.group, math.inf, None, running_task))
        complete: Callable[[Any], None]
        try:
            if task.stream_metrics is None:
                outcome = function()
            else:
                with task.stream_metrics.measure_task(task.label):
                    outcome = function()
            complete = task.set_result
        except BaseException as error:
            outcome, complete = error, task.set_exception
        del function  # What it references must be free before a waiter continues.
        current_context.reset(token)
        with self._lock:
            self._deactivate(running_task)
            self._idle_workers.append(worker)
            self._dispatch()
        complete(outcome)
        del task, outcome, complete  # An exception's traceback references this frame.

    def _run_monitor(self) -> None:
        while True:
            time.sleep(_MONITOR_INTERVAL_SECONDS)
            with self._lock:
                if not (self._worker_count or self._ready):
                    self._has_monitor = False
                    return
                callbacks = self._update_slot_holders()
                self._dispatch()
            while callbacks:
                callbacks.pop()()

    def _update_slot_holders(self) -> list[Callable[[], None]]:
        """Gives slots to exactly those active tasks that compute, and returns the `on_tick` callbacks."""
        now = time.monotonic()
        for running_task in self._active:
            if now - running_task.start_time > MAX_SLOT_SECONDS or not running_task.is_computing(now):
                self._release_slot(running_task, now)
            elif running_task not in self._slot_holders:
                self._acquire_slot(running_task, now)
        return [callback for running_task in self._active if (callback := running_task.on_tick)]


class _StorePool(ThreadPoolExecutor):
    def submit[T](self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        group = get_context().group

        def run_in_group() -> T:
            with group.activate():
                return function(*arguments, **keywords)

        return super().submit(run_in_group)


#: For tasks that mostly wait for the network. It belongs to the process, since stores and commands use it without a
#: server, and it has no threads until it is used.
io_pool = TaskPool("io", _IO_SLOTS, _IO_SLOTS_PER_GROUP, is_io=True)


@contextmanager
def blocking() -> Iterator[None]:
    """Releases the current task's slot while the enclosed code waits. Outside a pool's task it has no effect."""
    context = get_context()
    running_task: RunningTask | None = context.running_task
    if running_task is None:
        yield
        return
    running_task.pool.suspend_task(running_task)
    try:
        with use_context(context._replace(running_task=None)):
            yield
    finally:
        with charge_time_to(None):
            running_task.pool.resume_task(running_task)


@contextmanager
def use_cpu_clock(cpu_clock: int | None) -> Iterator[None]:
    """Sets the clock that shows whether the current task computes. With None, it is presumed to compute."""
    running_task: RunningTask | None = get_context().running_task
    if running_task is None:
        yield
        return
    outer_clock, running_task.cpu_clock = running_task.cpu_clock, cpu_clock
    try:
        yield
    finally:
        running_task.cpu_clock = outer_clock


class TaskLock:
    """A lock that may be held for long. A task releases its slot while it waits for one."""

    def __init__(self, wait_label: str | None = None) -> None:
        """Waiting is charged to `wait_label` in the stream's metrics, and by default to the running node."""
        self._lock, self._wait_label = threading.Lock(), wait_label

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            with charge_time_to(self._wait_label or get_current_label()), blocking():
                self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
