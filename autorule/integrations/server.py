"""The reward over HTTP. `docs/other-trainers.md` describes the routes."""

import asyncio
import hmac
import os
import socket
from base64 import b64encode
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from autorule.core.chat import COMMON_CONTROL_TOKENS, ChatEncoder
from autorule.core.config import Config
from autorule.core.conversation import Response
from autorule.core.errors import AutoRuleError, UsageError
from autorule.core.files import parse_json
from autorule.core.logs import logger
from autorule.core.markup import THINKING, read_rollout
from autorule.core.models import Pretrained
from autorule.data import pairing, to_response
from autorule.integrations.batcher import Batcher
from autorule.integrations.templates import messages_in
from autorule.llm.endpoint import is_loopback
from autorule.reward import RuleReward
from autorule.reward.reward import to_responses

TOKEN_VARIABLE = "AUTORULE_API_KEY"
MAX_BODY_BYTES = 8 << 20
MAX_RESPONSES = 4096


def serve(config: Config, host: str, port: int) -> None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token or is_loopback(host)):
        raise UsageError(
            f"Anyone who can reach {host} could use this server, and spend on its judge. "
            f"Export a key as {TOKEN_VARIABLE}, or leave --host out."
        )
    try:  # Before the models load, so that a port in use costs no wait.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
        # Or a kept-alive reply's body waits 40 ms for its headers to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --host or --port."
        ) from None
    policy = config.policy.model and Pretrained.named(config.policy, "policy").tokenizer()
    encoder = ChatEncoder(policy) if policy and policy.chat_template else None
    app = build_app(Batcher(RuleReward(config)), token, encoder)
    logger.info(f"Serving the reward at http://{host}:{port}")
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def build_app(batcher: Batcher, token: str, policy: ChatEncoder | None) -> FastAPI:
    app = FastAPI(openapi_url=None)

    async def lists(request: Request, *keys: str, optional: str = "") -> list[list[Any]]:
        _require_token(request, token)
        body = parse_json(await _limited_body(request), "The body")
        if optional and isinstance(body, dict) and body.get(optional) is not None:
            keys += (optional,)
        found = [body.get(key) if isinstance(body, dict) else None for key in keys]
        values = [each for each in found if isinstance(each, list) and each]
        if len(values) < len(keys) or len(set(map(len, values))) > 1:
            raise UsageError(f"Send a JSON object with {' and '.join(keys)}: lists of one length.")
        if len(values[0]) > MAX_RESPONSES:
            raise HTTPException(413, f"Send at most {MAX_RESPONSES} responses in a request.")
        return values

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok", "rules": batcher.reward.rules.hash}

    @app.post("/v1/score")
    async def score(request: Request) -> JSONResponse:
        responses = to_responses(*await lists(request, "prompts", "responses", optional="rules"))
        return JSONResponse({"rows": await asyncio.wrap_future(batcher.submit(responses))})

    @app.post("/get_reward")
    async def get_reward(request: Request) -> JSONResponse:
        samples = enumerate(zip(*await lists(request, "query", "prompts"), strict=True))
        responses = [read_sample(q, p, policy, f"item {at}") for at, (q, p) in samples]
        rows = await asyncio.wrap_future(batcher.submit(responses))
        rewards, means = ([row[key] for row in rows] for key in ("reward", "score"))
        # OpenRLHF sends one sample a call, and puts each value into a list itself.
        shape: Callable[[list[float]], Any] = (lambda v: v[0]) if len(rows) == 1 else list
        logs = {"rule_mean": float(np.mean(means))}
        return JSONResponse({"rewards": shape(rewards), "scores": shape(means), "extra_logs": logs})

    app.add_exception_handler(UsageError, _answer_with(400))
    app.add_exception_handler(ClientDisconnect, _answer_with(400))  # Nobody is left to hear it.
    app.add_exception_handler(AutoRuleError, _answer_with(503))
    return app


def _answer_with(status: int) -> Callable[[Request, Exception], Awaitable[JSONResponse]]:
    async def answer(_: Request, error: Exception) -> JSONResponse:
        return JSONResponse({"detail": str(error).encode(errors="replace").decode()}, status)

    return answer


def _require_token(request: Request, token: str) -> None:
    """OpenRLHF can set no header, but sends a password in its URL as Basic authorisation."""
    if not token:
        return
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    given = f"{scheme.lower()} {secret.strip()}".encode("latin-1")  # As the header was decoded.
    accepted = (b"bearer " + token.encode(), b"basic " + b64encode(f"autorule:{token}".encode()))
    if not any(hmac.compare_digest(given, each) for each in accepted):
        detail = f"Send the server's {TOKEN_VARIABLE} as a bearer token."
        raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


async def _limited_body(request: Request) -> str:
    too_large = HTTPException(413, f"A body may hold {MAX_BODY_BYTES >> 20} MB at most.")
    if int(request.headers.get("Content-Length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    try:
        return body.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError("The body is not UTF-8. Send JSON.") from None


def read_sample(query: Any, prompt: Any, policy: ChatEncoder | None, where: str) -> Response:
    """`query` is the prompt and the reply, decoded from tokens."""
    if not isinstance(query, str) or not isinstance(prompt, str):
        raise UsageError(f"{where}: each query and prompt must be a string.")
    openings = list(pairing.OPENS_TURN.finditer(prompt))
    if (start := query.find(prompt)) >= 0:
        reply = query[start + len(prompt) :]
    # Decoding can change spacing. Counting turns is safe from those that a reply makes up.
    elif openings and len(again := list(pairing.OPENS_TURN.finditer(query))) >= len(openings):
        reply = query[again[len(openings) - 1].end() :]
    else:
        raise UsageError(f"{where}: the query does not hold its prompt. Was the prompt cut?")
    if not (messages := policy and messages_in(prompt, policy)):
        messages = pairing.turns(prompt)  # The usual templates are known without a tokenizer.
        if messages and messages[-1]["role"] == "assistant":  # That one only invites the reply.
            messages.pop()
    if not messages and COMMON_CONTROL_TOKENS.search(prompt):
        raise UsageError(
            f"{where}: the prompt is in a chat template that is not known. Start the server with "
            "--policy MODEL, so that it can use that model's."
        )
    messages = messages or [{"role": "user", "content": prompt}]
    if policy and (ending := policy.tokenizer.eos_token) and reply.rstrip().endswith(ending):
        reply = reply.rstrip().removesuffix(ending)
    opening = next((each for each in THINKING if prompt.rstrip().endswith(each)), "")
    rollout = read_rollout(pairing.without_ending(reply), opening, has_other_turns=False)
    return to_response(messages, [rollout], where)
