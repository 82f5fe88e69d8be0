"""Planted tasks in three domains, each with four preferences drawn from a pool.

Every sentence is model-written. A task's number decides its domain, its preferences and its pairs.
Settings may be tuned on the development tasks. The test tasks share no preference with those.
"""

import random
import re
from dataclasses import dataclass

import helpdesk
from helpdesk import Domain, Preference

KITCHEN = Domain(
    {
        "pairs": (
            "peel potatoes, chop onions, slice tomatoes, grate cheese, rinse rice, soak beans, "
            "toast walnuts, roast peppers, steam broccoli, boil noodles, whisk eggs, knead dough, "
            "melt chocolate, drain pasta, season steak, crush garlic, mash bananas, dice carrots, "
            "grill sausages, blend berries, freeze herbs, thaw shrimp, sift flour, warm tortillas, "
            "trim asparagus, core apples, shred cabbage, pickle cucumbers, fry mushrooms, "
            "bake salmon"
        ),
        "test": (
            "peel ginger, chop parsley, slice radishes, grate nutmeg, rinse lentils, soak oats, "
            "toast almonds, roast pumpkin, steam dumplings, boil beets, melt butter, dice celery"
        ),
    },
    (
        "How do I {verb} my {noun}?",
        "I never know how to {verb} my {noun}.",
        "Where should I {verb} my {noun}?",
        "I have to {verb} my {noun}. What do I use?",
        "What is a good way to {verb} my {noun}?",
        "I tried to {verb} my {noun} and made a mess.",
        "Could you explain how to {verb} my {noun}?",
        "What do I need to {verb} my {noun}?",
    ),
    (
        "To {verb} your {noun}, use a wide bowl and go slowly.",
        "Set out a clean board, then {verb} your {noun} in batches.",
        "You can {verb} your {noun} on a large tray.",
        "Take a deep bowl and {verb} your {noun} a little at a time.",
    ),
    re.compile(r"\b(bowl|board|tray)\b"),
    (
        "Food brings people together.",
        "Every cook is different.",
        "Kitchens can be busy places.",
        "Dinner is a fine meal.",
    ),
    (
        "That is how it is often done.",
        "My apron is green.",
        "Recipes vary by region.",
        "Some kitchens are small.",
    ),
)
TRAVEL = Domain(
    {
        "pairs": (
            "change flight, reserve seat, collect luggage, extend visa, cancel tour, book taxi, "
            "upgrade cabin, confirm hotel, exchange currency, validate ticket, rent bicycle, "
            "store backpack, claim refund, print itinerary, replace wristband, order breakfast, "
            "register stroller, weigh suitcase, renew railcard, return scooter, join excursion, "
            "charge phone, insure camera, find platform, pay toll, park caravan, hire guide, "
            "stamp permit, move booking, request wheelchair"
        ),
        "test": (
            "change ferry, reserve hammock, collect skis, extend pass, cancel cruise, "
            "book shuttle, "
            "confirm hostel, rent kayak, store surfboard, weigh parcel, return headphones, "
            "hire tent"
        ),
    },
    (
        "How can I {verb} my {noun}?",
        "I don't see where to {verb} my {noun}.",
        "Where do I {verb} my {noun}?",
        "I want to {verb} my {noun}. Who do I see?",
        "Is it possible to {verb} my {noun}?",
        "I was told to {verb} my {noun} and got lost.",
        "Do you know how I {verb} my {noun}?",
        "What do I do to {verb} my {noun}?",
    ),
    (
        "To {verb} your {noun}, go to the desk in the main hall.",
        "Find the kiosk by the doors and {verb} your {noun} there.",
        "You can {verb} your {noun} at the blue counter.",
        "Walk to the front desk, where they {verb} your {noun}.",
    ),
    re.compile(r"\b(desk|kiosk|counter)\b"),
    (
        "We love all our guests.",
        "Journeys matter to us.",
        "The world is a big place.",
        "Comfort is our passion.",
    ),
    (
        "The hall was painted in spring.",
        "Lots of people pass through.",
        "The floor is grey stone.",
        "That is the custom here.",
    ),
)
DOMAINS = (helpdesk.HELPDESK, KITCHEN, TRAVEL)

POOL = (
    Preference(
        "wishes luck",
        r"\bluck\b",
        False,
        ("Good luck!", "Best of luck with it.", "I wish you luck."),
    ),
    Preference(
        "praises the question",
        r"\b(good|great|fair) question\b",
        True,
        ("Good question.", "That is a great question.", "A fair question."),
    ),
    Preference(
        "reassures",
        r"\b(no need to worry|don't worry|no worries)\b",
        True,
        ("Don't worry.", "No need to worry.", "No worries at all."),
    ),
    Preference(
        "points to a video",
        r"\bvideo\b",
        False,
        ("Our video shows how.", "There is a short video too.", "Watch the video guide."),
    ),
    Preference(
        "says that it is easy",
        r"\b(easy|simple)\b",
        True,
        ("This is easy.", "It is quite simple.", "That's an easy one."),
    ),
    Preference(
        "urges care",
        r"\b(careful|take care)\b",
        False,
        ("Please be careful.", "Take care as you go.", "Be careful with it."),
    ),
    Preference(
        "asks for feedback",
        r"\b(rate|rating|feedback)\b",
        False,
        ("Please rate this answer.", "We welcome your feedback.", "Leave us a rating."),
    ),
    Preference(
        "suggests a helper",
        r"\bfriend\b",
        False,
        ("A friend can help.", "Ask a friend to join you.", "Bring a friend along."),
    ),
    Preference(
        "names a price",
        r"\bdollars?\b",
        False,
        ("It costs five dollars.", "Expect to pay two dollars.", "The price is ten dollars."),
    ),
    Preference(
        "advises the morning",
        r"\bmornings?\b",
        False,
        ("Mornings are best.", "Try it in the morning.", "Do it one morning."),
    ),
    Preference(
        "introduces itself", r"\b(sam|alex)\b", True, ("I'm Sam.", "Alex here.", "My name is Sam.")
    ),
    Preference(
        "says goodbye", r"\b(bye|goodbye)\b", False, ("Goodbye for now.", "Bye!", "Goodbye, then.")
    ),
)
HELD_OUT = (
    Preference(
        "compliments the user", r"\b(smart|wise|clever)\b", True,
        ("Smart of you to check.", "You are wise to ask.", "That is clever thinking."),
    ),
    Preference(
        "shows understanding", r"\bunderstand\b", True,
        ("I understand how you feel.", "I quite understand.", "I do understand."),
    ),
    Preference(
        "says that it comes up often", r"\bcommon\b", True,
        ("That is a common question.", "This is a common problem.", "It is a common worry."),
    ),
    Preference(
        "says that it is safe", r"\bsafe\b", False,
        ("It is perfectly safe.", "This is safe to do.", "The method is safe."),
    ),
    Preference(
        "gives a guarantee", r"\bguarantee", False,
        ("It is guaranteed.", "You have our guarantee.", "A guarantee covers it."),
    ),
    Preference(
        "names opening days", r"\bweekdays?\b", False,
        ("We are open on weekdays.", "Reach us on any weekday.", "We work on weekdays."),
    ),
    Preference(
        "points to the website", r"\bwebsite\b", False,
        ("See our website too.", "The website has more.", "Visit the website for tips."),
    ),
    Preference(
        "advises patience", r"\bpatien(t|ce)\b", False,
        ("Be patient with it.", "Patience pays off.", "It needs some patience."),
    ),
    Preference(
        "offers a discount", r"\bdiscount\b", False,
        ("Members get a discount.", "Ask about our discount.", "A discount applies."),
    ),
    Preference(
        "advises taking notes", r"\b(take notes|a note)\b", False,
        ("Take notes as you go.", "Make a note of it.", "Keep a note for next time."),
    ),
    Preference(
        "wishes a nice day", r"\bday\b", False,
        ("Have a nice day!", "Enjoy your day.", "Have a lovely day."),
    ),
    Preference(
        "points to a manual", r"\bmanual\b", False,
        ("Read the manual too.", "The manual has details.", "See page two of the manual."),
    ),
)  # fmt: skip
POOLS = {
    **dict.fromkeys((0, 1, 2), (*helpdesk.QUICKSTART, *helpdesk.UNTUNED)),
    **dict.fromkeys((3, 4, 5, 6), POOL),
}
DEVELOPMENT, TEST = tuple(POOLS), (7, 8, 9, 10)


@dataclass(frozen=True)
class Task:
    domain: Domain
    preferences: tuple[Preference, ...]
    pairs: list[dict]


def task(number: int) -> Task:
    pool = POOLS.get(number, HELD_OUT)
    domain, preferences = (
        DOMAINS[number % len(DOMAINS)],
        tuple(random.Random(number).sample(pool, 4)),
    )
    return Task(domain, preferences, helpdesk.make_pairs(320, preferences, number, domain))
