"""No file takes more than its time and memory, holds up another request, or outlasts its client."""

import asyncio
import pickle
import secrets
import struct
import threading
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from unittest import mock

import psutil
import pytest
from PIL import Image, PngImagePlugin
from vllm.multimodal.processing import BaseMultiModalProcessor

from app.cache import SizedCache
from app.generation.admission import BodyTicket
from app.media.decoders import MAX_JPEG_SCANS, Decoder, decode_image
from app.media.media_items import MediaError, MediaFile
from app.sandbox import SandboxLimits
from tests.media.support import (
    Chat,
    ask,
    in_the_past,
    jpeg_with_scans,
    last_ids,
    last_prompt,
    shades,
    with_settings,
)
from tests.support.client import KEYS, wait_until
from tests.support.pictures import chat_image, plain, saved, user


@pytest.fixture(scope="module")
def slow_jpeg():
    """Within every limit, and several seconds of work."""
    return jpeg_with_scans(MAX_JPEG_SCANS, 8192)


@pytest.fixture(scope="module")
def tight_decoder():
    limits = SandboxLimits(cpu_seconds=1, memory_bytes=2**28, max_jobs=1, max_jobs_per_sender=1)
    decoder = Decoder(partial(decode_image, max_pixels=2**26), limits)
    yield lambda data: asyncio.run(decoder.decode(MediaFile("image", data, "")))()
    decoder._sandbox.close()


@pytest.fixture
def library(vision):
    return vision.core.model.media.library


def asking(*images):
    return Chat().body([user(*map(chat_image, images))])


def post(server, body, key="ada", path=Chat.path):
    return server.http.post(path, json=body, headers={"authorization": f"Bearer {KEYS[key]}"})


def fork_server_of(processor):
    return psutil.Process(processor.decoders["image"]._sandbox._fork_server.pid)


def running_job(processor):
    """The process that decodes, once it is well into its work."""

    def busy():
        with suppress(psutil.NoSuchProcess):
            return [job for job in fork_server_of(processor).children() if job.cpu_times().user > 0.05]

    return wait_until(busy)[0]


@contextmanager
def held_processor(processor):
    """No item is processed until the block ends. Yields the grey of each that has had its turn."""
    process, greys, go_on = processor.process, [], threading.Event()

    def held(file, load):
        greys.append(load().getpixel((0, 0))[0])
        assert go_on.wait(60)
        return process(file, load)

    with mock.patch.object(processor, "process", held):
        try:
            yield greys, go_on.set
        finally:
            go_on.set()


def png_with_chunks(count):
    data = plain(0)
    empty = struct.pack(">I4sI", 0, b"aBCd", zlib.crc32(b"aBCd"))
    return data[:33] + empty * count + data[33:]


@pytest.mark.parametrize("kind", ["scans", pytest.param("chunks", marks=pytest.mark.slow), "canvas"])
def test_any_way_to_cost_too_much_ends_in_a_refusal(tight_decoder, slow_jpeg, kind):
    data = {
        "scans": lambda: slow_jpeg,
        "chunks": lambda: png_with_chunks(2_500_000),
        "canvas": lambda: saved(Image.new("1", (8192, 8192))),
    }[kind]()
    with pytest.raises(MediaError, match="too much time or memory"):
        tight_decoder(data)
    assert tight_decoder(plain(7)).getpixel((0, 0)) == (7, 7, 7)


def test_metadata_stay_in_the_sandbox(tight_decoder):
    texts = PngImagePlugin.PngInfo()
    for number in range(8):
        texts.add_text(str(number), "a" * 10**6, zip=True)
    image = tight_decoder(saved(Image.new("RGB", (8, 8)), pnginfo=texts))
    assert len(pickle.dumps(image)) < 1000


@pytest.mark.parametrize(
    ("data", "message", "note"),
    [
        (lambda: saved(Image.new("1", (1, 1_200_000))), "1 by 1200000 pixels", "it is too thin"),
        (lambda: jpeg_with_scans(206, 64), "more than 100 scans", "it could not be read"),
    ],
)
def test_a_costly_image_is_refused_when_new_and_a_note_when_old(vision, processor, data, message, note):
    part = chat_image(data())
    with mock.patch.object(processor, "process") as process:
        refused = Chat().send(vision, user(part))
        assert refused.status_code == 400 and message in refused.text
        assert (
            Chat().send(vision, *in_the_past(part)).headers["x-request-adjusted"] == "history.image=omitted"
        )
    assert note in last_prompt(vision) and not process.called


@pytest.mark.parametrize("path", [Chat.path, Chat.count_path])
def test_decoding_holds_up_no_other_image_and_stops_when_its_client_leaves(
    vision, processor, slow_jpeg, path
):
    """Each case's job also shows that an earlier leaving was not remembered as the file's fault."""
    ask(vision, 10, 12)
    spent = fork_server_of(processor).cpu_times().children_user
    with vision.open_stream(path, **asking(slow_jpeg)):
        job = running_job(processor)
        job.suspend()
        try:
            assert ask(vision, 10, 120 + len(path)).status_code == 200
        finally:
            job.resume()
    wait_until(lambda: not job.is_running())
    assert fork_server_of(processor).cpu_times().children_user - spent < 2


def test_a_job_that_the_kernel_kills_is_not_the_files_fault(vision, processor, slow_jpeg):
    body = Chat().body(in_the_past(chat_image(slow_jpeg)))
    with ThreadPoolExecutor() as pool:
        for _ in range(2):
            reply = pool.submit(post, vision, body)
            running_job(processor).kill()
            assert reply.result().status_code == 503


@pytest.mark.parametrize(
    ("grey", "error"),
    [(150, MemoryError()), (151, RuntimeError("DefaultCPUAllocator: can't allocate memory"))],
)
def test_a_processor_without_memory_is_not_the_files_fault(vision, grey, error):
    with mock.patch("app.engine.patches.process_items", side_effect=error):
        assert ask(vision, grey).status_code == 503
    assert ask(vision, grey).status_code == 200


def test_a_cached_image_does_not_wait_for_the_processor(vision, processor, protocol):
    history = [user(protocol.image(plain(10)))]
    protocol.send(vision, *history)
    with ThreadPoolExecutor(8) as pool, held_processor(processor) as (greys, _):
        for _ in range(8):
            pool.submit(post, vision, asking(plain(11) + secrets.token_bytes(8)))
        wait_until(lambda: greys and vision.core.service.admission.preparing == 8)
        for path in (protocol.path, protocol.count_path, f"{protocol.path}/render"):
            assert post(vision, protocol.body(history), path=path).status_code == 200
        assert len(greys) == 1


def test_keys_take_turns_at_the_processor(vision, processor, library):
    with ThreadPoolExecutor(6) as pool, held_processor(processor) as (greys, release):
        replies = [pool.submit(post, vision, asking(plain(160 + number))) for number in range(5)]
        wait_until(lambda: len(library._jobs) == 5 and library._thread_semaphore._waiting)
        replies.append(pool.submit(post, vision, asking(plain(170)), "unnamed"))
        wait_until(lambda: len(library._thread_semaphore._waiting) == 2)
        release()
        assert {reply.result().status_code for reply in replies} == {200}
    assert greys.index(170) <= 2


@pytest.mark.parametrize("is_first", [True, False])
def test_two_requests_share_a_new_image_and_one_may_leave(vision, processor, library, decoded, is_first):
    body = asking(plain(180 + is_first))

    def wait_for_waiters(count):
        wait_until(lambda: [job.waiters for job in list(library._jobs.values())] == [count])

    with held_processor(processor) as (greys, release), ExitStack() as stack:
        clients = []
        for count in (1, 2):
            clients.append(stack.enter_context(vision.open_stream(**body)))
            wait_for_waiters(count)
        clients.pop(0 if is_first else 1).close()
        wait_for_waiters(1)
        release()
        assert clients[0].recv(12) == b"HTTP/1.1 200"
    assert (decoded.call_count, len(greys), library._jobs) == (1, 1, {})


@pytest.fixture
def tensors(processor, library):
    """How many items' tensors are alive as each new item is processed. The cache of unused ones is off."""
    process, made, alive = processor.process, [], []

    def watched(file, load):
        alive.append(sum(reference() is not None for reference in made))
        item = process(file, load)
        made.append(weakref.ref(item.result.tensors["pixel_values"].data))
        return item

    with (
        mock.patch.object(processor, "process", watched),
        mock.patch.object(library, "_unused", SizedCache(0)),
    ):
        yield alive


def new_images(protocol):
    return [user(*(protocol.image(plain(grey) + secrets.token_bytes(8)) for grey in (30, 20, 10)))]


def test_counting_keeps_no_tensors_and_is_exact_past_the_context(vision, protocol, tensors):
    history = new_images(protocol)
    with mock.patch.object(vision.core.service._engine, "max_model_len", 100):
        counts = [post(vision, protocol.body(history), path=protocol.count_path).json() for _ in range(2)]
    assert tensors == [0, 0, 0] and counts[0] == counts[1]
    protocol.send(vision, *history)
    assert shades(vision) == [30, 20, 10]
    assert counts[0].get("count", counts[0].get("input_tokens")) == len(last_ids(vision))


def test_an_image_that_was_just_counted_is_not_processed_again(vision, decoded):
    post(vision, asking(plain(190)), path=Chat.count_path)
    ask(vision, 190)
    assert (decoded.call_count, shades(vision)) == (1, [190])


def test_counting_has_a_limit_of_its_own(vision):
    with (
        mock.patch.object(vision.core.service._engine, "max_model_len", 50),
        mock.patch("app.generation.attachments.MAX_COUNTED_TOKENS", 150),
    ):
        replies = [post(vision, asking(*[plain(10)] * count), path=Chat.count_path) for count in (2, 3)]
    assert (replies[0].status_code, replies[1].json()["error"]["code"]) == (200, "context_length_exceeded")


@pytest.mark.parametrize("path", [Chat.path, f"{Chat.path}/render"])
def test_a_prompt_that_is_too_long_does_not_gather_tensors(vision, tensors, path):
    with mock.patch.object(vision.core.service._engine, "max_model_len", 150):
        reply = post(vision, Chat().body(new_images(Chat())), path=path)
    assert (reply.json()["error"]["code"], tensors) == ("context_length_exceeded", [0, 1, 1])


def test_a_prompt_that_only_looked_too_long_gets_its_tensors(vision, tensors):
    history = [*in_the_past(chat_image(b"broken")), user(chat_image(plain(191)), chat_image(plain(192)))]
    with mock.patch.object(vision.core.service._engine, "max_model_len", 190):
        assert Chat().send(vision, *history).status_code == 200
    assert shades(vision) == [191, 192]


def test_items_that_are_processed_together_have_a_limit(vision, processor):
    uncached = BaseMultiModalProcessor._apply_hf_processor.__get__(processor._processor)
    with (
        mock.patch.object(processor._processor, "_cached_apply_hf_processor", uncached),
        mock.patch("app.media.library._MAX_TOGETHER_BYTES", 6 * 2**20),
    ):
        assert ask(vision, 10).status_code == 200
        assert "processes a prompt's media together" in ask(vision, 10, 20).text


@pytest.mark.parametrize("scheme", ["http", "file"])
def test_fetched_bytes_count_against_their_key(vision, web, folder, scheme):
    data = plain(10) + bytes(300_000)
    web.pages["/large"] = data
    (folder / "large").write_bytes(data)
    body = asking(f"{web.url}/large" if scheme == "http" else (folder / "large").as_uri())
    service = vision.core.service
    other_request = BodyTicket(service.admission, next(iter(service.keys.values())))
    with with_settings(vision, max_queued_body_bytes=10**6), closing(other_request):
        other_request.add(300_000)
        assert [post(vision, body, key).status_code for key in ("ada", "unnamed")] == [503, 200]
    assert post(vision, body).status_code == 200


def test_fetching_stops_when_the_client_leaves(vision, web):
    hung_up = threading.Event()

    def silent(request):
        request.answer(200)
        request.rfile.read(1)
        hung_up.set()

    web.pages["/silent"] = silent
    with with_settings(vision, media_fetch_timeout=600):
        with vision.open_stream(**asking(f"{web.url}/silent")):
            wait_until(lambda: web.asked)
        assert hung_up.wait(60)
