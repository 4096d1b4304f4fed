import gc
import io

import pytest
from django.http import FileResponse, StreamingHttpResponse
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route
from starlette.testclient import TestClient
from werkzeug import Response

import runtab

RUN_OPTIONS = {"user": "acme", "max_steps": 3}


@runtab.tool
def get_word():
    return "word"


def generate_words(count=2):
    for _ in range(count):
        yield get_word()


async def generate_words_async(count=2):
    for word in generate_words(count):
        yield word


def request_page(handler):
    return TestClient(Starlette(routes=[Route("/", handler)])).get("/").text


def assert_run_covers_its_tools(fake_tracker, status, tool_count):
    *tool_steps, run_step = fake_tracker.get_steps()
    assert run_step["name"] == "bot"
    assert run_step["status"] == status
    assert [(step["parent_id"], step["user"]) for step in tool_steps] == [(run_step["id"], "acme")] * tool_count


@pytest.mark.parametrize("response_class", [StreamingResponse, EventSourceResponse])
@pytest.mark.parametrize("generate", [generate_words, generate_words_async])
def test_run_of_a_starlette_handler_lasts_until_its_stream_ends(fake_tracker, response_class, generate):
    @runtab.agent("bot", **RUN_OPTIONS)
    async def handle(request):
        return response_class(generate())

    assert request_page(handle).count("word") == 2
    assert_run_covers_its_tools(fake_tracker, "ok", tool_count=2)


def test_run_that_begins_in_a_sync_body_continues_after_each_yield(fake_tracker):
    def generate_in_run():
        with runtab.run("bot", **RUN_OPTIONS):
            yield from generate_words()

    assert request_page(lambda request: StreamingResponse(generate_in_run())) == "wordword"
    assert_run_covers_its_tools(fake_tracker, "ok", tool_count=2)


@pytest.mark.parametrize(
    "read_body",
    [lambda body: StreamingHttpResponse(streaming_content=body), lambda body: Response(body).iter_encoded()],
)
def test_limit_of_a_block_stops_a_wsgi_stream_that_is_read_later(fake_tracker, read_body):
    with runtab.run("bot", **RUN_OPTIONS):
        response = read_body(generate_words(10))
    assert runtab.current_run() is None
    with pytest.raises(runtab.BudgetExceeded):
        list(response)
    assert runtab.current_run() is None
    assert_run_covers_its_tools(fake_tracker, "stopped", tool_count=4)


@pytest.mark.parametrize("is_closed", [True, False])
def test_run_is_cancelled_when_its_stream_is_closed_or_dropped(fake_tracker, is_closed):
    with runtab.run("bot", **RUN_OPTIONS):
        response = Response(generate_words())
    next(response.response)
    if is_closed:
        response.close()
    else:
        del response
        gc.collect(0)
    assert_run_covers_its_tools(fake_tracker, "cancelled", tool_count=1)


def test_flush_option_sends_the_run_when_its_stream_ends(fake_tracker):
    with runtab.run("bot", flush=True):
        response = Response(generate_words())
    assert response.get_data() == b"wordword"
    assert fake_tracker.get_ended_steps("agent") != []


def test_file_and_list_bodies_are_not_wrapped(fake_tracker):
    file = io.BytesIO(b"text")
    with runtab.run("bot"):
        responses = [FileResponse(file), Response([b"text"])]
    assert responses[0].file_to_stream is file
    assert responses[1].is_sequence
    assert fake_tracker.get_step()["status"] == "ok"
