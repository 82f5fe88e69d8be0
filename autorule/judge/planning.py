"""Check a judge and estimate its work, without loading weights."""

from autorule.core.chat import ChatEncoder
from autorule.core.config import Config
from autorule.core.models import is_classifier
from autorule.judge.backends.entailment import entailment_label
from autorule.judge.backends.question import Question, QuestionTokenizer
from autorule.judge.loading import local_source, open_judge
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
