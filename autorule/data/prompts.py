"""A row's whole prompt, from all the columns that hold a part of it. Every command uses this."""

from typing import Any

from autorule.core.conversation import stored
from autorule.data.columns import Row
from autorule.data.pairs import Prompt, to_messages, to_prompt

PROMPTS = ("prompt", "instruction", "question", "query", "input", "conversations", "context")
ADDED_TO_A_PROMPT = ("input", "context")


def prompt_in(row: Row, where: str) -> Any:
    """Text or messages, without the system prompt. None where there is no prompt column."""
    name = next((name for name in (*PROMPTS, "messages") if row.get(name) is not None), None)
    if name is None:
        return "" if row.keys() & set(PROMPTS) else None
    prompt = row[name]
    for extra in (row.get(each) for each in ADDED_TO_A_PROMPT if each != name):
        if isinstance(extra, list) and all(isinstance(each, str) for each in extra):
            extra = "\n".join(extra)  # Retrieved passages.
        # Some sets keep a whole prompt beside its parts.
        if isinstance(prompt, str) and isinstance(extra, str) and extra.strip():
            is_inside = name == "prompt" and extra.strip() in prompt
            prompt = prompt if is_inside else f"{prompt}\n{extra}"
    if not isinstance(history := row.get("history"), list) or not history:
        return prompt
    if all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        history = [message for turn in history for message in exchange(*turn)]
    return history + list(to_prompt(prompt, where))


def exchange(question: Any, reply: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


def with_system(prompt: Prompt, row: Row, where: str) -> Prompt:
    system = row.get("system", row.get("system_prompt"))
    if isinstance(system, list) and system and isinstance(system[0], dict):  # Anthropic's blocks.
        system = [{"role": "system", "content": system}] if "text" in system[0] else None
    elif not (isinstance(system, str) and system.strip()):
        system = None
    if not system or prompt[0]["role"] == "system":
        return prompt
    return stored(to_messages(system, "system", where)) + prompt
