import asyncio
import threading

import numpy as np
import pytest
import tensorflow as tf

from tfx_artifacts.export.session import Session
from tfx_artifacts.server import stopping, versions
from tfx_artifacts.server.lanes import Lane


@pytest.fixture(scope="module")
def count_to(tmp_path_factory):
    @tf.function(input_signature=[tf.TensorSpec([], tf.int32, "end")], autograph=False)
    def count(end):
        return {"steps": tf.while_loop(lambda n: n < end, lambda n: [n + 1], [0])[0]}

    tf.saved_model.save(tf.Module(), folder := tmp_path_factory.mktemp("counter"), count)
    session = Session(folder, versions._ONE_CPU, stopping.add_checks)
    return lambda end: session.run("serving_default", {"end": np.array(end, np.int32)})["steps"]


@pytest.mark.parametrize("server_stops", [False, True])
def test_a_running_loop_ends_once_nobody_waits_for_it(count_to, server_stops):
    began, counted = threading.Event(), []

    def call():
        began.set()
        counted.append(count_to(1_000_000))

    async def abandon():
        lane = Lane(1)
        assert await lane.run(count_to, 3) == 3
        waiting = asyncio.create_task(lane.run(call))
        await asyncio.to_thread(began.wait)
        lane.close() if server_stops else waiting.cancel()
        await asyncio.gather(waiting, return_exceptions=True)
        assert server_stops or await lane.run(count_to, 4) == 4
        lane.join()

    asyncio.run(abandon())
    assert not counted
