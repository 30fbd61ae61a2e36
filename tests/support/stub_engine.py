"""A thread that stands in for vLLM's engine process, and plays the scripts of `tests/replay`.

It speaks the engine's protocol over real ZMQ sockets, so everything in the front-end is the real thing,
vLLM's client included. It compiles no grammar and scores no prompt, and has no cache unless it is given one.
For a pooling model, `stub_pooler.py` stands in for the scripts.
"""

import math
import threading
from collections import deque

import zmq
from vllm.multimodal.cache import MultiModalCacheMissError, engine_receiver_cache_from_config
from vllm.v1.core.sched.utils import check_stop
from vllm.v1.engine import (
    EngineCoreEventType,
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    EngineCoreRequestType,
    FinishReason,
    UtilityOutput,
)
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.metrics.stats import PrefillStats, SchedulerStats
from vllm.v1.request import Request
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder, UtilityResult

from app.engine.plugins.engine_core import restore_output
from tests.replay.replay_script import Crash, Player
from tests.support.stub_aux import StubAux
from tests.support.stub_controls import StubControls, next_leg
from tests.support.stub_pooler import StubPooler

STEP_MS = 1


class StubEngine(threading.Thread):
    def __init__(self, config, tokenizer, addresses):
        super().__init__(daemon=True)
        # vLLM's request for each of the latest sequences, as it arrived.
        self.received = deque(maxlen=64)
        # A `say(...)` for each of the coming sequences, for tests whose prompts should hold no script.
        self.queued = deque()
        # A function from a prompt's ids to a `say(...)`, for a model that answers by what it reads.
        self.answer = None
        # A `StubPrefixCache`, if a test needs one.
        self.prefix_cache = None
        # How it crashed, in a script's words.
        self.crashed_by = None
        # It is killed once it has run this many steps, not counting those of trials.
        self.steps_left = math.inf
        self.controls = StubControls()
        # vLLM's cache of media tensors, and how many items have come with theirs.
        self.tensor_cache = engine_receiver_cache_from_config(config)
        self.tensors_received = 0
        self._config = config
        self._is_pooling = config.model_config.runner_type == "pooling"
        self._player = StubPooler(config.model_config, tokenizer) if self._is_pooling else Player(tokenizer)
        self._addresses = addresses
        self._encoder = MsgpackEncoder()
        # Each is vLLM's request and its playback, by id, in the order of arrival.
        self._sequences = {}
        self._stopping = threading.Event()

    def stop(self):
        self._stopping.set()
        self.join()

    def run(self):
        with (
            zmq.Context() as context,
            context.socket(zmq.DEALER) as inputs,
            context.socket(zmq.PUSH) as outputs,
        ):
            self._inputs, self._outputs = inputs, outputs
            inputs.identity = bytes(2)
            inputs.linger, outputs.linger, outputs.sndhwm = 0, 100, 0
            inputs.reconnect_ivl = outputs.reconnect_ivl = 1  # The front-end binds later.
            inputs.connect(self._addresses["input_address"])
            outputs.connect(self._addresses["output_address"])
            inputs.send(b"")  # Ready, with nothing to add to the configuration.
            try:
                while not self._stopping.is_set():
                    self._read_inputs()
                    self._step()
            except Crash as crash:
                self.crashed_by = crash.by
                if crash.by == "raise":
                    outputs.send(EngineCoreProc.ENGINE_CORE_DEAD)
                if crash.by in ("raise", "hang"):
                    self._stopping.wait()

    def _read_inputs(self):
        wait = STEP_MS if self._sequences else 50
        while self._inputs.poll(wait):
            wait = 0
            kind, *frames = map(bytearray, self._inputs.recv_multipart())
            match EngineCoreRequestType(bytes(kind)):
                case EngineCoreRequestType.ADD:
                    self._add(MsgpackDecoder(EngineCoreRequest).decode(frames))
                case EngineCoreRequestType.ABORT:
                    for sequence_id in MsgpackDecoder().decode(frames):
                        self._sequences.pop(sequence_id, None)
                    self._send_step([])
                case EngineCoreRequestType.UTILITY:
                    _, call_id, method, arguments = MsgpackDecoder().decode(frames)
                    failure, result = self.controls.answer(method, arguments, self._abort_all)
                    if method == "get_supported_tasks":
                        result = self._player.tasks
                    answer = UtilityOutput(call_id, failure, UtilityResult(result))
                    self._send(EngineCoreOutputs(utility_output=answer))

    def _abort_all(self):
        aborted, self._sequences = self._sequences, {}
        self._send_step([EngineCoreOutput(each, [], finish_reason=FinishReason.ABORT) for each in aborted])

    def _add(self, core_request):
        assert core_request.request_id not in self._sequences, "this would kill the real engine"
        if core_request.mm_features and not self._find_tensors(core_request):
            return
        self.received.append(core_request)
        if core_request.abort_immediately:
            return
        block_hasher = self.prefix_cache and self.prefix_cache.block_hasher
        request = Request.from_engine_core_request(core_request, block_hasher)
        restore_output(request)
        request.record_event(EngineCoreEventType.QUEUED)
        if self._is_pooling:
            self._sequences[request.request_id] = request, None
            return
        queued = self.queued.popleft() if self.queued else ""
        if self.answer:
            queued = self.answer(core_request.prompt_token_ids)
        playback = self._player.load(
            core_request.prompt_token_ids, request.sampling_params, queued, request.num_output_tokens
        )
        self._sequences[request.request_id] = request, playback

    def _find_tensors(self, core_request):
        self.tensors_received += sum(feature.data is not None for feature in core_request.mm_features)
        try:
            if self.tensor_cache:
                self.tensor_cache.get_and_update_features(core_request.mm_features)
        except MultiModalCacheMissError as miss:
            sequence_id = core_request.request_id
            refusal = EngineCoreOutput(
                sequence_id, [], finish_reason=FinishReason.ERROR, mm_cache_miss_hashes=miss.mm_hashes
            )
            self._send(EngineCoreOutputs(outputs=[refusal], finished_requests={sequence_id}))
            return False
        assert all(feature.data for feature in core_request.mm_features), "this would kill the real engine"
        return True

    def _step(self):
        if self.controls.is_paused:
            return
        running = list(self._sequences.values())[: self._config.scheduler_config.max_num_seqs]
        if self._is_pooling:
            running = [sequence for sequence in running if not self._player.holds(sequence[0])]
        if running and not running[0][0].request_id.endswith("-trial"):
            self.steps_left -= 1
            if self.steps_left < 0:
                raise Crash({"by": "kill"})
        if running and self._is_pooling:
            self._send_step([self._pool(request) for request, _ in running])
        elif running:
            self._generate(*zip(*running, strict=True))

    def _generate(self, requests, playbacks):
        sampled = [playback.advance() for playback in playbacks]
        outputs = list(map(self._append, requests, sampled))
        logprobs = self._player.logprobs(playbacks, sampled)
        wanted = [
            (index, index, len(outputs[index].new_token_ids))
            for index, request in enumerate(requests)
            if request.sampling_params.num_logprobs is not None
        ]
        self._send_step(outputs, logprobs.gather_requests(wanted, len(outputs)) if wanted else None)

    def _begin_output(self, request):
        output = EngineCoreOutput(request.request_id, [])
        if request.events:
            request.record_event(EngineCoreEventType.SCHEDULED)
            output.events = request.take_events()
        if request.take_prefill_stats():
            cached = self.prefix_cache.look_up(request) if self.prefix_cache else 0
            output.prefill_stats = PrefillStats()
            output.prefill_stats.set(request.num_prompt_tokens, cached, 0)
        return output

    def _pool(self, request):
        output = self._begin_output(request)
        output.pooling_output, output.finish_reason = self._player.pool(request), FinishReason.STOP
        del self._sequences[request.request_id]
        return output

    def _append(self, request, sampled):
        output = self._begin_output(request)
        for token in sampled:
            output.new_token_ids.append(token)
            request.append_output_token_ids(token)
            if check_stop(request, self._config.model_config.max_model_len):
                output.finish_reason, output.stop_reason = request.get_finished_reason(), request.stop_reason
                output.kv_transfer_params = next_leg(request)
                if self.prefix_cache:
                    self.prefix_cache.keep(request)
                del self._sequences[request.request_id]
                break
        StubAux.add_to(output, request)
        return output

    def _send_step(self, outputs, logprobs=None):
        running = min(len(self._sequences), self._config.scheduler_config.max_num_seqs)
        stats = SchedulerStats(num_running_reqs=running, num_waiting_reqs=len(self._sequences) - running)
        step = EngineCoreOutputs(outputs=outputs, scheduler_stats=stats, packed_logprobs=logprobs)
        step.weight_version = self.controls.weight_version
        self._send(step)

    def _send(self, message):
        self._outputs.send_multipart(self._encoder.encode(message))
