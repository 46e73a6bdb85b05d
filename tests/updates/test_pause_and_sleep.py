"""Pauses, sleep and resets of the cache change no bit, and an update outlives its source and its runner."""

import shutil

import pytest
import trio
from msgspec import structs

from actors_engine import LLM, RequestError, SamplingParams, UnavailableError
from actors_engine.protocol.marks import Mark
from support import tiny
from support.local import complete, generate
from support.processes import eventually, runner_of
from support.updates import JOBS, SAMPLED, of_a_new_engine, replies, trained, trained_copy, updatable, update

LONG = [(JOBS[0][0], structs.replace(SAMPLED, max_tokens=400))]


async def start(nursery, runtime, jobs):
    """Returns a list that gets the replies, once they have been submitted."""

    async def run():
        finished.extend(await replies(runtime, jobs))

    finished = []
    open_before = len(runtime.system.scheduler.sequences)
    nursery.start_soon(run)
    while len(runtime.system.scheduler.sequences) == open_before:
        await trio.lowlevel.checkpoint()
    return finished


async def test_a_kept_request_goes_on_after_a_reset_and_finishes_before_an_update(checkpoint, tmp_path):
    new = trained_copy(checkpoint(), tmp_path / "new")
    async with (runtime := updatable(checkpoint())).open():
        control = runtime.control
        expected = await replies(runtime, LONG)
        async with trio.open_nursery() as nursery:
            early = await start(nursery, runtime, LONG)
            while runtime.system.clients.totals.generated == 400:
                await trio.lowlevel.checkpoint()
            await control.pause("keep")
            late = await start(nursery, runtime, JOBS)
            await control.reset_prefix_cache()
            assert len(runtime.system.scheduler.waiting) == 3
            await update(runtime, new)
            assert len(runtime.system.scheduler.waiting) == 2 and control.is_paused
            await control.resume()
    assert early == expected and early[0].weight_version == "0"
    assert late == await of_a_new_engine(new)


async def test_a_reset_forgets_the_cache_and_an_abort_cancels(checkpoint):
    async with (runtime := updatable(checkpoint())).open():
        cached = []
        for reset in (False, True, False):
            cached += [result.cached_tokens for result in await complete(runtime, JOBS[:1])]
            if reset:
                await runtime.control.reset_prefix_cache()
        assert cached == [0, 39, 0]
        async with trio.open_nursery() as nursery:
            cancelled = await start(nursery, runtime, LONG)
            await runtime.control.pause("abort")
        assert cancelled[0].finish_reason == "cancelled"


async def test_a_sleeping_engine_survives_its_runner_and_never_wakes_to_other_weights(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    new = trained_copy(model, tmp_path / "new")
    async with (runtime := updatable(model)).open():
        control = runtime.control
        before = await replies(runtime)
        await control.sleep("wait")
        runtime.runner.ranks[0].kill()
        while not runtime.system.marks[Mark.REPLACED_WHILE_ASLEEP]:
            await trio.sleep(0.01)
        async with trio.open_nursery() as nursery:
            waiting = await start(nursery, runtime, JOBS)
            await control.wake_up()
        assert waiting == before

        await control.sleep("wait")
        shutil.copyfile(new / "model.safetensors", min(model.glob("*.safetensors")))
        with pytest.raises(RequestError, match="files have changed"):
            await control.wake_up()
        await update(runtime, new)
        assert control.is_asleep
        await control.wake_up()
        assert await replies(runtime) == await of_a_new_engine(new)


@pytest.mark.slow
def test_in_real_processes_sleep_frees_memory_and_an_update_outlives_its_source_and_its_runner(tmp_path):
    tiny.save_random("llama", tiny.SHAPE | {"hidden_size": 768, "intermediate_size": 4096}, model := tmp_path / "old")
    weight_bytes = 2 * sum(file.stat().st_size for file in model.glob("*.safetensors"))  # in float32
    new = trained_copy(model, tmp_path / "new")
    ((prompt, _), _) = JOBS
    expected = generate(new, [(prompt, SAMPLED)], dtype="float32").outputs[0]
    with LLM(model, dtype="float32", num_threads=2, enable_weight_updates=True) as llm:
        resident = lambda: runner_of().memory_info().rss  # noqa: E731
        running = [llm.generate_async(prompt, SamplingParams(max_tokens=2)) for _ in range(20)]
        llm.pause("wait")
        assert [result.result(60).outputs[0].finish_reason != "cancelled" for result in running] == [True] * 20
        llm.resume()
        llm.update_weights(trained(model, 2))
        after_one_update = resident()
        assert llm.update_weights(new, version="final") == "final"
        assert resident() < after_one_update + weight_bytes / 2
        llm.sleep()
        assert resident() < after_one_update - 0.9 * weight_bytes
        shutil.rmtree(new)
        shutil.rmtree(model)
        llm.wake_up()
        assert llm.generate(prompt, SAMPLED).outputs == expected

        (killed := runner_of()).kill()
        eventually(lambda: not killed.is_running())
        again = llm.generate(prompt, SAMPLED).outputs
        assert again == expected and again[0].weight_version == "final"
    with pytest.raises(UnavailableError, match="shut down"):
        llm.sleep()
