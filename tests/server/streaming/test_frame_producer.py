"""The task protocol of FrameProducer. test_resume.py checks the frames' contents for random graphs."""

import feedline as fl
from feedline._stream.receiver import build_read_request
from feedline_server.execution.rank_group import RankGroupRegistry
from feedline_server.streaming.frame_producer import NoTask
from feedline_server.streaming.open_stream import open_stream


def open_producer(local, dataset):
    request = build_read_request(local.describe(dataset).name, {})
    return open_stream(local.dataset_manager, RankGroupRegistry(), request).producer


def decode_values(producer, frames):
    return [int(element["value"]) for frame in frames for element in frame.decode_elements(producer.schema)]


def test_indexed_tasks_need_no_wait_and_run_in_any_order(local):
    producer = open_producer(local, fl.range(20))
    tasks = list(iter(producer.get_next_task, NoTask.END))
    assert NoTask.WAIT not in tasks
    frames = [task() for task in reversed(tasks)]
    assert decode_values(producer, reversed(frames)) == list(range(20))
    assert producer.get_end().row == 20


def test_sequential_producer_waits_until_previous_task_has_read_its_rows(local):
    producer, frames, next_tasks = open_producer(local, fl.range(20).filter("value % 2 == 0")), [], []

    def request_next_task():
        next_tasks.append(producer.get_next_task(request_next_task))

    request_next_task()
    while (task := next_tasks.pop()) is not NoTask.END:
        assert producer.get_next_task() is NoTask.WAIT
        frames.append(task())
    assert decode_values(producer, [frame for frame in frames if frame.element_count]) == list(range(0, 20, 2))
    assert producer.get_next_task() is NoTask.END
