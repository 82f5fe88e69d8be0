"""Scripted OpenAI-compatible servers on loopback."""

import json
import math
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Http:
    """A raw answer, for scripts that need a status other than 200."""

    status: int
    body: object = None
    headers: dict = field(default_factory=dict)


class Server:
    """Answers each POST with `script(body)`, and keeps the bodies in `requests`."""

    def __init__(self, script, card, metrics, port=0):
        self.script, self.requests, self.authorizations = script, [], []
        self.listing, self.paths, self.headers = {"data": [card]}, [], []
        owner = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                if self.path.partition("?")[0].endswith("/models"):
                    self.send(owner.listing)
                elif self.path == "/health":
                    self.send(b"")
                else:
                    self.send(metrics(owner).encode() if metrics else Http(404))

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                owner.requests.append(body)
                owner.authorizations.append(self.headers["Authorization"])
                owner.paths.append(self.path)
                owner.headers.append(self.headers)
                self.send(owner.script(body))

            def send(self, answer):
                if callable(answer):
                    answer(self)
                    return
                answer = answer if isinstance(answer, Http) else Http(200, answer)
                body = answer.body
                payload = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_response(answer.status)
                for name, value in {**answer.headers, "Content-Length": len(payload)}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(payload)

            def log_message(self, *_):
                pass

        class Listener(ThreadingHTTPServer):
            request_queue_size = 128

        self._http = Listener(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()


def drop(handler):
    """An answer that closes the connection without a word."""


def trickle(handler):
    """An answer of blank lines, for as long as the client listens."""
    handler.send_response(200)
    handler.end_headers()
    with suppress(OSError):
        while True:
            handler.wfile.write(b"\n")
            time.sleep(0.05)


def chat_reply(content, finish_reason="stop", **fields):
    return {
        "choices": [{"message": {"content": content, **fields}, "finish_reason": finish_reason}]
    }


def last_message(body):
    return body["messages"][-1]["content"]


def between(text, tag):
    return re.search(rf"<{tag}>\n(.*?)\n?</{tag}>", text, re.DOTALL)[1]


def step_of(body):
    text = last_message(body)
    if "contradict each other" in text:
        return "contradict"
    return "extract" if "<analysis>" in text else "merge" if "<rules>" in text else "reason"


QUALITIES = {
    "thank": ("The reply thanks the user.", "The reply thanks the user warmly."),
    "sorry": ("The reply apologises.", "The reply apologises sincerely."),
}


def reasoning_teacher(body):
    """Notices two qualities of the winner, names them in its chain alone, and merges by verb."""
    text, step = last_message(body), step_of(body)
    if step == "reason":
        winner = re.search(r"preferred side (\w)", text)[1]
        side = re.search(rf'<side name="{winner}">(.*?)</side>', text, re.DOTALL)[1].lower()
        noticed = " ".join(word for word in QUALITIES if word in side)
        return chat_reply("It was nicer.", reasoning=f"Length {len(text)}. Noticed: {noticed}")
    if step == "extract":
        analysis = between(text, "analysis")
        if analysis == "It was nicer.":
            return chat_reply('["The reply is nice."]')
        variant = int(re.search(r"\d+", analysis)[0]) % 2
        found = [wordings[variant] for word, wordings in QUALITIES.items() if word in analysis]
        return chat_reply(f"Here they are:\n```json\n{json.dumps(found)}\n```")
    if step == "contradict":
        return chat_reply("[]")
    groups = {}
    for number, rule in re.findall(r"(\d+)\. (.*)", between(text, "rules")):
        verb = rule.split()[2].strip(".")
        groups.setdefault(verb, {"rule": rule, "from": []})["from"].append(int(number))
    return chat_reply(json.dumps(list(groups.values())))


def meets(question):
    """A rule is met if the reply holds the rule's last word."""
    rule = re.search(r"(?:Rule:|this rule true of the reply\?)\n([^<\n]*)", question)[1]
    word = rule.split()[-1].strip(".")
    known = {"astronomy": "planet", "food": "cake"}  # So that it passes the start-up check.
    return known.get(word, word) in between(question, "reply")


def chat_judge(body):
    return chat_reply("Yes" if meets(last_message(body)) else "No.")


def likes_e(body):
    return chat_reply("Yes" if between(last_message(body), "reply").count("e") >= 3 else "No")


def vllm_judge(tokenizer, mass=0.99):
    yes, no = (tokenizer(word).input_ids[0] for word in ("Yes", "No"))

    def script(body):
        choices = []
        for index, prompt in enumerate(body["prompt"]):
            likely, unlikely = (yes, no) if meets(tokenizer.decode(prompt)) else (no, yes)
            top = dict.fromkeys(body["logprob_token_ids"], -9999.0)
            top |= {likely: math.log(0.9 * mass), unlikely: math.log(0.1 * mass)}
            named = {f"token_id:{token}": value for token, value in top.items()}
            choices.append({"index": index, "logprobs": {"top_logprobs": [named]}})
        return {"choices": choices[::-1]}  # Only `index` says which prompt a choice answers.

    return script
