"""Stands in for vLLM: notes how it was started, and judges as the scripted judge does."""

import json
import os
import sys
import threading
from pathlib import Path

import servers

port = next(int(each.partition("=")[2]) for each in sys.argv if each.startswith("--port="))
names = ("CUDA_VISIBLE_DEVICES", "VLLM_API_KEY")
started = {"arguments": sys.argv[1:], "pid": os.getpid(), **{n: os.environ.get(n) for n in names}}
Path(f"vllm-{port}.json").write_text(json.dumps(started))
if str(port) == os.environ.get("DYING_PORT"):
    sys.exit(3)
servers.Server(servers.likes_e, {"id": "scripted"}, None, port)
threading.Event().wait()
