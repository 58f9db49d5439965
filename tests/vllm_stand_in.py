"""A stand-in for `vllm serve`. It samples with stock transformers, and loads the weights that it is sent.

Run as a program, it takes vLLM's command line. Like vLLM, it draws by a generator of its own.
"""

import argparse
import base64
import io
import json
import os
import threading
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel
from stand_in import stand_in
from transformers import AutoModelForCausalLM, AutoTokenizer


class Vllm:
    """`script(request)` may give a sample's ids. `fault(path, request)` may give an answer in place of its own."""

    def __init__(self, folder, script=None):
        self.folder, self.script, self.fault = folder, script, lambda path, request: None
        self.models = {"base": AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)}
        self.requests, self.lock = [], threading.Lock()
        self.drawn = defaultdict(list)  # the samples' ids, by seed
        self.is_paused = self.is_raw = self.gives_routes = False
        self.shift = 0.0  # of each sampled token's log-probability, up and down in turn

    def __call__(self, method, path, headers, body):
        request = json.loads(body) if body else None
        self.requests.append((method, path, request))
        self.key = headers.get("Authorization")
        if answer := self.fault(path, request):
            return answer
        with self.lock, torch.no_grad():
            return self.answer(path.partition("?")[0], request)

    def answer(self, path, request):
        match path:
            case "/v1/models":
                return 200, {
                    "data": [{"id": name, "parent": None if name == "base" else "base"} for name in self.models]
                }
            case "/v1/completions" if self.is_paused or request["model"] not in self.models:
                return (503 if self.is_paused else 404), {"error": {"message": "No such model, or paused."}}
            case "/v1/completions":
                return 200, {"choices": [self.complete(self.models[request["model"]], request)]}
            case "/detokenize":
                return 200, {"prompt": AutoTokenizer.from_pretrained(self.folder).decode(request["tokens"])}
            case "/v1/load_lora_adapter":
                base = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)
                self.models[request["lora_name"]] = PeftModel.from_pretrained(base, request["lora_path"])
            case "/v1/unload_lora_adapter":
                del self.models[request["lora_name"]]
            case "/pause" | "/resume":
                self.is_paused = path == "/pause"
            case "/collective_rpc" if self.is_paused and request["method"] == "reload_weights":
                path = request["kwargs"]["weights_path"]
                self.models["base"] = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
            case _ if path != "/health":
                return 404, {"detail": "Not Found"}
        return 200, b"Success"

    def complete(self, model, request):
        prompt = request["prompt"]
        if "prompt_logprobs" in request:
            scores = model(input_ids=torch.tensor([prompt])).logits[0].log_softmax(-1)
            best = scores.topk(request["prompt_logprobs"]).indices.tolist()
            places = zip(scores.tolist(), prompt[1:], best, strict=False)
            listed = [{token: {"logprob": row[token]} for token in (own, *top)} for row, own, top in places]
            return {"prompt_logprobs": [None, *listed]}
        scripted = self.script and self.script(request)
        whole = model(input_ids=torch.tensor([prompt + scripted])).logits[0, len(prompt) - 1 :] if scripted else None
        ids, log_probs, likeliest = [], [], []
        generator = torch.Generator().manual_seed(request["seed"])
        while len(ids) < request["max_tokens"] and not set(ids[-1:]) & set(request["stop_token_ids"]):
            raw = whole[len(ids)] if scripted else model(input_ids=torch.tensor([prompt + ids])).logits[0, -1]
            logits = raw / request["temperature"]
            logits[logits < logits.topk(request["top_k"] or len(logits)).values[-1]] = -torch.inf
            ids.append(scripted[len(ids)] if scripted else int(logits.softmax(-1).multinomial(1, generator=generator)))
            scores = (raw if self.is_raw else logits).log_softmax(-1).clamp(min=-9999)
            log_probs.append(scores[ids[-1]].item() + self.shift * (-1) ** len(ids))
            listed = [ids[-1], *scores.topk(request["logprobs"]).indices.tolist()]
            likeliest.append({f"token_id:{token}": scores[token].item() for token in listed})
        self.drawn[request["seed"]].append(ids)
        choice = {"token_ids": ids, "logprobs": {"token_logprobs": log_probs, "top_logprobs": likeliest}}
        return choice | {"routed_experts": routed_experts(model, prompt + ids[:-1]) if self.gives_routes else None}


def routed_experts(model, ids):
    """Encodes each token's experts as vLLM does: an array of [tokens, layers, chosen], as a .npy file in base64."""
    logits = torch.stack(model(input_ids=torch.tensor([ids]), output_router_logits=True).router_logits, 1)
    np.save(file := io.BytesIO(), logits.topk(model.config.num_experts_per_tok).indices.numpy().astype(np.uint8))
    return base64.b64encode(file.getvalue()).decode()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("command", "model", "--port"):
        parser.add_argument(name)
    asked, others = parser.parse_known_args()
    started = {"pid": os.getpid(), "arguments": others, "environment": dict(os.environ)}
    Path(os.environ["STAND_IN_REPORT"]).write_text(json.dumps(started))
    if "--wrong" in others:
        raise SystemExit("error: unrecognized arguments: --wrong")
    server = Vllm(asked.model)
    if "--die" in others:
        server.fault = lambda path, request: "step-2" in str(request) and os._exit(print("CUDA error", flush=True) or 1)
    with stand_in(server, int(asked.port)):
        threading.Event().wait()
