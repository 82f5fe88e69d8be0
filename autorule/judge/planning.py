"""Check a judge and estimate its work, without loading weights."""

from autorule.chat import ChatEncoder
from autorule.config import Config
from autorule.judge.entailment import entailment_label
from autorule.judge.opening import local_source, open_judge
from autorule.judge.question import Question, QuestionTokenizer
from autorule.models import is_classifier
from autorule.rules import RuleSet

_TURN_TOKENS = 6  # A chat template's own, between the rule and the verdict.


def expected_tokens(
    config: Config, rules: RuleSet, encoder: ChatEncoder, prompt: int, reply: int
) -> int:
    """What the judge computes for one reply, counted with another model's tokenizer."""
    texts = [len(encoder.tokens(rule.text)) for rule in rules.rules if rule.check is None]
    if not texts:
        return 0
    asked = sum(texts) + _TURN_TOKENS * len(texts)
    settings = config.judge
    if settings.url:
        open_judge(config, rules.rules)  # Runs the start-up check.
    elif is_classifier((source := local_source(config)).config()):
        entailment_label(source)
        return asked + len(texts) * reply
    else:
        QuestionTokenizer(settings, source.chat_tokenizer("judge"), settings.max_tokens, 1)
    frame = sum(len(encoder.tokens(m["content"])) for m in Question(settings).messages("", "", "."))
    shared = min(frame + prompt + reply, settings.max_tokens)
    return asked + shared * (1 if settings.layout == "conversation_first" else len(texts))
