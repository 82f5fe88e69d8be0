"""Put a run's own in-process teacher behind a chat route, so that OpenJudge gets the same one.

python experiments/tutoring/serve_teacher.py runs/tutoring
"""

import asyncio
import json
import queue
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from typing import Any

import uvicorn
from fastapi import FastAPI

from autorule.core.config import Config
from autorule.core.models import Pretrained
from autorule.core.run import Run
from autorule.llm import Generation, Sampling, load_model

app = FastAPI()
waiting: queue.SimpleQueue[tuple[dict[str, Any], Future[Generation]]] = queue.SimpleQueue()


def fitted(text: str, response_format: dict[str, Any]) -> str:
    """Decoding is not constrained, so prose is cut away, and fields never asked for are blank."""
    required = dict.fromkeys(response_format["json_schema"]["schema"]["required"], "")
    with suppress(ValueError):
        found, _ = json.JSONDecoder(strict=False).raw_decode(text, text.index("{"))
        return json.dumps(required | ({"metadata": {}} if "metadata" in required else {}) | found)
    return text


@app.post("/v1/chat/completions")
async def complete(body: dict[str, Any]) -> dict[str, Any]:
    waiting.put((body, pending := Future()))
    text = (await asyncio.wrap_future(pending)).text
    message = {"role": "assistant", "content": fitted(text, body["response_format"])}
    return {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}


def answer_in_batches(config: Config) -> None:
    teacher = config.teacher
    hardware = config.hardware().with_int8(bool(teacher.int8))
    source = Pretrained.named(teacher, "teacher")
    model = load_model(source, lambda: hardware, "teacher", teacher.batch_size)
    for seed in count(config.seed):
        jobs = [waiting.get()]
        time.sleep(2)
        jobs += [waiting.get() for _ in range(waiting.qsize())]
        first = jobs[0][0]
        thinks = first["chat_template_kwargs"]["enable_thinking"]
        budget = teacher.thinking_tokens if thinks else None
        sampling = Sampling(teacher.max_tokens, first["temperature"], seed, thinks, budget)
        for at, answer in model.generate([body["messages"] for body, _ in jobs], sampling):
            jobs[at][1].set_result(answer)
            print(f"{len(jobs)} in the batch; read and wrote {answer.tokens}", flush=True)


if __name__ == "__main__":
    settings = Config.load(Run(sys.argv[1]).config)
    threading.Thread(target=answer_in_batches, args=[settings], daemon=True).start()
    uvicorn.run(app, host="127.0.0.1", port=8080, log_level="warning")
