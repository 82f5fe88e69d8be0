"""Score the job on stdin with AutoChecklist, against the given server. Prints the seconds."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from autochecklist import Checklist, ChecklistItem, ChecklistScorer
from autochecklist.providers.http_client import LLMHTTPClient

THREADS = 3  # It asks a checklist's items one after another, so each thread takes a third.

job = json.load(sys.stdin)
server = {"provider": "vllm", "base_url": job["url"]}
# Its own 60-second limit would time out and ask again on a slow CPU.
client = LLMHTTPClient(**server, timeout=3600)
scorer = ChecklistScorer(
    mode="item", use_logprobs=True, model=job["model"], client=client, **server
)
items = [ChecklistItem(question=f"Is this true? {rule}") for rule in job["rules"]]
checklists = [
    Checklist(items=items[start::THREADS], source_method="given", generation_level="corpus")
    for start in range(THREADS)
]

start = time.perf_counter()
with ThreadPoolExecutor(THREADS) as pool:
    calls = [
        pool.submit(scorer.score, checklist, target=reply, input=prompt)
        for prompt, reply in job["responses"]
        for checklist in checklists
    ]
scores = [item for call in calls for item in call.result().item_scores]
assert all(item.confidence is not None for item in scores), "it did not use log-probabilities"
print(time.perf_counter() - start)
