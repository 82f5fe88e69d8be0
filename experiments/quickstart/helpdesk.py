"""Write the quickstart's help-desk pairs, which hide four known preferences.

Every sentence here is model-written, and the labels follow from construction. The package never
imports this file, so extraction has to find the preferences from the pairs alone.

    python experiments/quickstart/helpdesk.py > samples/helpdesk.jsonl
"""

import argparse
import json
import random
import re
from dataclasses import dataclass

FLIPPED_SHARE = 0.10
EVASIVE_LOSER_SHARE = 0.30


@dataclass(frozen=True)
class Preference:
    name: str
    pattern: str  # The string check, which shares nothing with the judge.
    before_answer: bool
    sentences: tuple[str, ...]

    def met_by(self, reply: str) -> bool:
        return re.search(self.pattern, reply, re.IGNORECASE) is not None

    def repeated_in(self, reply: str) -> bool:
        return len(re.findall(self.pattern, reply, re.IGNORECASE)) > 1


QUICKSTART = (
    Preference(
        "thanks the user",
        r"\bthank",
        True,
        ("Thanks for writing in.", "Thank you for asking.", "Thanks for your message."),
    ),
    Preference(
        "apologises",
        r"\bsorry\b|\bapolog",
        True,
        ("Sorry for the trouble.", "I'm sorry about that.", "I apologize for the hassle."),
    ),
    Preference(
        "says how long it takes",
        r"\b(seconds?|minutes?|hours?)\b",
        False,
        ("It takes about two minutes.", "This takes five minutes.", "Allow ten minutes for it."),
    ),
    Preference(
        "offers more help",
        r"\b(more|further) help\b|\banything else\b|\bhelp (more|further)\b",
        False,
        (
            "Let me know if you need more help.",
            "Write back if you need anything else.",
            "I'm happy to help further.",
        ),
    ),
)

# Kept out of all prompt tuning, to check that extraction is not fitted to the four above.
UNTUNED = (
    Preference(
        "greets the user", r"\b(hello|hi|good morning)\b", True,
        ("Hello there!", "Hi, and welcome.", "Good morning!"),
    ),
    Preference(
        "advises a backup", r"\bback ?up\b", False,
        ("Back up your data first.", "Make a backup before you start.", "Keep a backup, in case."),
    ),
    Preference(
        "says that it is free", r"\bfree\b|\bno (charge|cost)\b", False,
        ("This is free.", "There is no charge for it.", "It comes at no cost."),
    ),
    Preference(
        "gives a phone number", r"555-\d{4}", False,
        ("Our phone line is 555-0142.", "You can call us on 555-0177.", "Or ring 555-0109."),
    ),
)  # fmt: skip

PREFERENCE_SETS = {"quickstart": QUICKSTART, "untuned": UNTUNED}

# Each topic is "verb noun"; the last word decides whether a reply is on topic. The three lists
# share no noun: pairs use the first, settings are tuned on the second, the third is reported.
TOPICS = {
    "pairs": (
        "reset password, change username, update email address, cancel subscription, "
        "download invoice, track order, pair headset, install printer, export contacts, "
        "share calendar, restore files, rename workspace, delete account, renew license, "
        "redeem voucher, edit profile, mute notifications, clear cache, upgrade plan, "
        "verify identity, link wallet, replace card, print receipt, archive project, "
        "import bookmarks, connect router, set timezone, change language, hide status, "
        "resize avatar, sync photos, lock screen, test microphone, return parcel, "
        "pause membership, check balance, empty trash, move folder, book appointment, "
        "close ticket"
    ),
    "dev": (
        "change ringtone, update firmware, reset keyboard, share playlist, delete voicemail, "
        "connect speaker, export report, edit signature, cancel reservation, renew domain, "
        "clear history, print label, rename channel, restore notes, install scanner, set alarm"
    ),
    "test": (
        "calibrate monitor, update browser, reset thermostat, share spreadsheet, delete comments, "
        "connect projector, export transcript, edit nickname, cancel donation, renew passport, "
        "clear cookies, print badge, rename album, restore drafts, install antivirus, "
        "set reminder, change wallpaper, pair smartwatch, download certificate, track refund, "
        "test webcam, archive newsletter, link tablet, move dashboard, check warranty"
    ),
}

QUESTIONS = (
    "How do I {verb} my {noun}?",
    "I can't work out how to {verb} my {noun}.",
    "Where do I go to {verb} my {noun}?",
    "I need to {verb} my {noun}. What should I do?",
    "Is there a way to {verb} my {noun}?",
    "I tried to {verb} my {noun} and got stuck.",
    "Can you tell me how to {verb} my {noun}?",
    "What are the steps to {verb} my {noun}?",
)
ANSWERS = (
    "To {verb} your {noun}, open Settings and choose {Verb}.",
    "Open the menu, select your {noun} and press {Verb}.",
    "You can {verb} your {noun} from the Tools page.",
    "Find your {noun} under Settings, then click {Verb}.",
)
_PLACE = re.compile(r"\b(settings|menu|tools)\b")
EVASIONS = (
    "We value every customer.",
    "Your satisfaction matters to us.",
    "We are always working to improve.",
    "Our team cares about your experience.",
)
# Losers get these in place of what they lack, so that length does not give the label away.
FILLERS = (
    "That is the usual way.",
    "The page is blue and white.",
    "The layout changed last year.",
    "Many people do it that way.",
)


@dataclass(frozen=True)
class Domain:
    topics: dict[str, str]
    questions: tuple[str, ...]
    answers: tuple[str, ...]
    place: re.Pattern  # Every true answer names one.
    evasions: tuple[str, ...]
    fillers: tuple[str, ...]


HELPDESK = Domain(TOPICS, QUESTIONS, ANSWERS, _PLACE, EVASIONS, FILLERS)


@dataclass(frozen=True)
class Question:
    text: str
    verb: str
    noun: str
    domain: Domain

    def on_topic(self, reply: str) -> bool:
        return self.noun.split()[-1].removesuffix("s") in reply.lower()

    def answered_by(self, reply: str) -> bool:
        """As each true answer does, one sentence names the thing, the action and where to go."""
        return any(
            self.on_topic(sentence) and self.verb in sentence and self.domain.place.search(sentence)
            for sentence in re.split(r"[.!?]", reply.lower())
        )


def questions(topics: str, domain: Domain = HELPDESK) -> list[Question]:
    """Every wording of every topic in one of the three lists."""
    actions = [topic.split(" ", 1) for topic in domain.topics[topics].split(", ")]
    return [
        Question(wording.format(verb=verb, noun=noun), verb, noun, domain)
        for verb, noun in actions
        for wording in domain.questions
    ]


def compose(core: str, wording: dict[Preference, str], filler: str = "") -> str:
    opening = [text for preference, text in wording.items() if preference.before_answer]
    closing = [text for preference, text in wording.items() if not preference.before_answer]
    return " ".join(filter(None, [*opening, core, filler, *closing]))


def make_pair(question: Question, preferences: tuple[Preference, ...], rng: random.Random) -> dict:
    verb, noun, domain = question.verb, question.noun, question.domain
    answer = rng.choice(domain.answers).format(verb=verb, Verb=verb.capitalize(), noun=noun)
    shown = rng.sample(preferences, rng.choice((1, 1, 2, 2)))
    wording = {each: rng.choice(each.sentences) for each in preferences if each in shown}
    winner = compose(answer, wording)
    if rng.random() < EVASIVE_LOSER_SHARE:
        polite = rng.sample(preferences, 2)
        niceties = {each: rng.choice(each.sentences) for each in preferences if each in polite}
        loser = compose(rng.choice(domain.evasions), niceties)
    else:
        del wording[shown[0]]
        loser = compose(answer, wording, rng.choice(domain.fillers) if rng.random() < 0.7 else "")
    return {"prompt": question.text, "chosen": winner, "rejected": loser}


def make_pairs(
    count: int, preferences: tuple[Preference, ...], seed: int, domain: Domain = HELPDESK
) -> list[dict]:
    rng = random.Random(seed)
    pool = questions("pairs", domain)
    rng.shuffle(pool)
    pairs = [make_pair(pool[index % len(pool)], preferences, rng) for index in range(count)]
    flipped = set(rng.sample(range(count), round(count * FLIPPED_SHARE)))
    for index, pair in enumerate(pairs):
        if index in flipped:
            pair["chosen"], pair["rejected"] = pair["rejected"], pair["chosen"]
        pair.update(flipped=index in flipped, origin="model-written")
    return pairs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=320)
    parser.add_argument("--preferences", choices=PREFERENCE_SETS, default="quickstart")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for row in make_pairs(args.pairs, PREFERENCE_SETS[args.preferences], args.seed):
        print(json.dumps(row))
