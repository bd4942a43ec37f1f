import asyncio

import numpy as np

from tfx_artifacts.server.service import Batcher


def submit(requests, max_rows):
    """Returns each call's rows, and each request's answer. A negative row fails its call."""
    calls = []

    async def run(signature, inputs):
        calls.append(inputs["x"].tolist())
        if (inputs["x"] < 0).any():
            raise ValueError
        return {"y": inputs["x"] * signature}

    async def all_at_once():
        batcher = Batcher(run, max_rows, max_workers=2)
        waiting = [batcher.submit(by, {"x": np.array(x)}, len(x)) for by, x in requests]
        return await asyncio.gather(*waiting, return_exceptions=True)

    answers = asyncio.run(all_at_once())
    return calls, [
        answer["y"].tolist() if isinstance(answer, dict) else type(answer) for answer in answers
    ]


def test_waiting_requests_share_a_call_up_to_the_limit_and_within_a_version():
    calls, answers = submit([(10, [1]), (10, [2, 3]), (10, [4, 5]), (100, [6])], max_rows=4)
    assert calls == [[1, 2, 3], [4, 5], [6]]
    assert answers == [[10], [20, 30], [40, 50], [600]]


def test_a_request_that_fails_takes_no_other_with_it():
    assert submit([(10, [1]), (10, [-1]), (10, [2])], max_rows=4)[1] == [[10], ValueError, [20]]


def test_a_request_whose_caller_has_gone_is_left_out_of_the_batch():
    async def run(signature, inputs):
        return {"rows": np.full(len(inputs["x"]), len(inputs["x"]))}

    async def one_of_three_goes():
        batcher = Batcher(run, 4, max_workers=1)
        asked = [asyncio.create_task(batcher.submit(1, {"x": np.ones(1)}, 1)) for _ in range(3)]
        await asyncio.sleep(0)
        asked.pop(1).cancel()
        return [answer["rows"].item() for answer in await asyncio.gather(*asked)]

    assert asyncio.run(one_of_three_goes()) == [2, 2]
