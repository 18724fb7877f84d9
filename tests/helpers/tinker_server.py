"""A stand-in for Tinker on loopback, written from the SDK's types. It computes with transformers and peft."""

import asyncio
import copy
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from aiohttp import web
from peft import LoraConfig, get_peft_model
from tinker import types
from tinker.proto import tinker_public_pb2 as proto
from transformers import AutoModelForCausalLM

API_KEY = "tml-only-for-the-stand-in"


@dataclass
class Adapter:
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer


def token_logprobs(model, inputs, targets):
    return model(torch.tensor([inputs]), use_cache=False).logits[0].log_softmax(-1)[range(len(targets)), targets]


class StandIn:
    """A method per endpoint. Tests replace one to make the service misbehave."""

    IMMEDIATE = ("config", "dynamic_config", "get_server_capabilities", "create_session", "session_heartbeat")
    IMMEDIATE += ("finish", "get_info", "create_sampling_session", "external_weights_urls")

    def __init__(self, model_path, storage):
        self.name, self.storage, self.url = str(model_path), storage, None
        self.base = AutoModelForCausalLM.from_pretrained(model_path)
        self.adapters, self.samplers, self.states, self.results = {}, {}, {}, []
        self.calls, self.gradients, self.silent = [], [], ()

    def bodies(self, endpoint):
        return [body for name, body in self.calls if name == endpoint]

    async def handle(self, request):
        if request.headers.get("X-API-Key") != API_KEY:
            return web.json_response({"detail": "Unknown API key"}, status=401)
        endpoint, raw = request.path.rpartition("/")[2], await request.read()
        if endpoint == "forward_backward":
            body = proto.ForwardBackwardRequest.FromString(raw)
        else:
            body = await request.json() if raw else {"url": request.path}
        if endpoint == "retrieve_future":
            return await self.retrieve(*self.results[int(body["request_id"])])
        self.calls.append((endpoint, body))
        if endpoint in self.IMMEDIATE:
            return web.json_response(getattr(self, endpoint)(body))
        try:
            result = getattr(self, endpoint)(body)
        except Exception as error:
            result = {"error": repr(error), "category": "server"}
        self.results.append((endpoint, result))
        return web.json_response({"request_id": str(len(self.results) - 1), "sample_sequence_ids": ["only"]})

    async def retrieve(self, endpoint, result):
        if endpoint in self.silent:
            await asyncio.sleep(0.2)
            return web.json_response({"queue_state": "active"}, status=408)
        if isinstance(result, dict):
            return web.json_response(result)
        return web.Response(body=result.SerializeToString(), content_type="application/x-protobuf")

    def config(self, body):
        return {"fwdbwd_max_chunk_len": 4}

    def dynamic_config(self, body):
        return {}

    session_heartbeat = finish = dynamic_config

    def get_server_capabilities(self, body):
        return {"supported_models": [{"model_name": self.name, "max_context_length": 2048}]}

    def create_session(self, body):
        return {"session_id": f"session{len(self.calls)}"}

    def get_info(self, body):
        return {"model_id": body["model_id"], "model_data": {"model_name": self.name}}

    def create_model(self, body):
        lora = types.CreateModelRequest(**body).lora_config
        assert lora.train_attn and lora.train_mlp and not lora.train_unembed
        torch.manual_seed(lora.seed)
        settings = LoraConfig(r=lora.rank, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(copy.deepcopy(self.base), settings).eval()
        model.peft_config["default"].base_model_name_or_path = "/only/on/the/service"
        optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
        return self._register(body, Adapter(model, optimizer))

    def _register(self, body, adapter):
        model_id = f"{body['session_id']}:train:{body['model_seq_id']}"
        self.adapters[model_id] = adapter
        return {"model_id": model_id}

    def forward_backward(self, request):
        assert request.loss_fn == "cross_entropy"
        rows, total = [], 0.0
        for datum in request.data:
            inputs = np.frombuffer(datum.model_input[0].encoded_text.tokens, np.int32).tolist()
            targets = np.frombuffer(datum.loss_fn_inputs["target_tokens"].dense, np.int64).tolist()
            weights = torch.tensor(np.frombuffer(datum.loss_fn_inputs["weights"].dense, np.float32))
            assert len(inputs) == len(targets) == len(weights)
            with torch.set_grad_enabled(not request.forward_only):
                logprobs = token_logprobs(self.adapters[request.model_id].model, inputs, targets)
                loss = -(weights * logprobs).sum()
            if not request.forward_only:
                loss.backward()
            rows.append(logprobs.detach().numpy())
            total += loss.item()
        offsets = np.cumsum([0, *(row.nbytes for row in rows)], dtype=np.int64).tobytes()
        tensor = proto.BatchedTensor(data=np.concatenate(rows).tobytes(), offsets=offsets, dtype=proto.DTYPE_FLOAT32)
        record = proto.ArrayRecord(fields={"logprobs": tensor}, num_datums=len(rows))
        return proto.ForwardBackwardOutput(loss_fn_outputs=[record], metrics={"loss:sum": total})

    def optim_step(self, body):
        adam, optimizer = types.AdamParams(**body["adam_params"]), self.adapters[body["model_id"]].optimizer
        (group,) = optimizer.param_groups
        group.update(lr=adam.learning_rate, betas=(adam.beta1, adam.beta2), eps=adam.eps)
        group.update(weight_decay=adam.weight_decay)
        norm = torch.nn.utils.clip_grad_norm_(group["params"], adam.grad_clip_norm or float("inf"))
        self.gradients.append(torch.cat([weight.grad.flatten() for weight in group["params"]]))
        optimizer.step()
        optimizer.zero_grad()
        return {"metrics": {"unclipped_grad_l2:mean": norm.item()}}

    def save_weights(self, body):
        path = f"tinker://{body['model_id']}/weights/{body['path']}"
        assert path not in self.states
        self.states[path] = copy.deepcopy(self.adapters[body["model_id"]])
        return {"path": path}

    def load_weights(self, body):
        adapter = copy.deepcopy(self.states[body["path"]])
        if not body["optimizer"]:
            adapter.optimizer.state.clear()
        return self._register(body, adapter)

    def save_weights_external(self, body):
        self.adapters[body["model_id"]].model.save_pretrained(self.storage / body["path"], save_embedding_layers=False)
        return {"path": f"tinker://{body['model_id']}/external_weights/{body['path']}"}

    def external_weights_urls(self, body):
        name = body["url"].split("/")[-2]
        urls = {file.name: f"{self.url}/files/{name}/{file.name}" for file in (self.storage / name).iterdir()}
        return {"urls": urls, "expires": "2100-01-01T00:00:00Z"}

    def save_weights_for_sampler(self, body):
        return self._new_sampler(copy.deepcopy(self.adapters[body["model_id"]].model))

    def create_sampling_session(self, body):
        assert body["base_model"] == self.name
        return self._new_sampler(self.base)

    def _new_sampler(self, model):
        name = f"sampler{len(self.samplers)}"
        self.samplers[name] = model
        return {"sampling_session_id": name}

    @torch.no_grad()
    def asample(self, body):
        request = types.SampleRequest(**body)
        model, prompt = self.samplers[request.sampling_session_id], request.prompt.to_ints()
        response = proto.SampleResponse(sequences=[self._generate(model, prompt, request.sampling_params)])
        if request.prompt_logprobs:
            scores = [np.nan, *token_logprobs(model, prompt[:-1], prompt[1:]).tolist()]
            response.prompt_logprobs = np.array(scores, np.float32).tobytes()
        return response

    def _generate(self, model, prompt, params):
        assert params.top_k == -1 and params.top_p == 1, "the stand-in samples from the whole distribution"
        generator, ids, logprobs, reason = torch.Generator().manual_seed(params.seed or 0), [], [], "LENGTH"
        while len(ids) < params.max_tokens and reason == "LENGTH":
            logits = model(torch.tensor([prompt + ids]), use_cache=False).logits[0, -1]
            log_p = (logits / (params.temperature or 1)).log_softmax(-1)
            token = torch.multinomial(log_p.exp(), 1, generator=generator) if params.temperature else log_p.argmax()
            ids.append(int(token))
            logprobs.append(float(log_p[ids[-1]]))
            reason = "STOP" if ids[-1] in (params.stop or ()) else reason
        return proto.SampledSequence(
            stop_reason=f"STOP_REASON_{reason}",
            tokens=np.array(ids, np.int32).tobytes(),
            logprobs=np.array(logprobs, np.float32).tobytes(),
        )


@contextmanager
def serving(model_path, storage):
    service, app = StandIn(model_path, storage), web.Application()
    app.add_routes([web.route("*", "/api/v1/{endpoint:.*}", service.handle), web.static("/files", storage)])
    loop, runner = asyncio.new_event_loop(), web.AppRunner(app, access_log=None, shutdown_timeout=1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    service.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield service
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
