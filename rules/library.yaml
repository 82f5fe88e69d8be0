# The general candidates that `autorule explain` tries on any pairs. Each is a plain statement, and
# the pairs decide whether it is a reward or a penalty. Word lists are in English.
format: 1

# Exact, and by degrees.
measures:
  word_length: The reply's words are long on average.
  long_words: Many of the reply's words have seven letters or more.
  sentence_length: The reply's sentences are long.
  variety: The reply seldom uses a word twice.
  repetition: The reply repeats its own phrases.
  capitals: Many of the reply's words begin with a capital.
  grounded: The reply's words come from the conversation.
  coverage: The reply takes up the words of the user's last message.
  copied: The reply copies phrases from the conversation.
  grounded_numbers: The reply's numbers come from the conversation.

# Exact. Each is tried as "The reply has ..." and, where `often` is given, as a rate.
patterns:
- {has: has a question mark, often: asks many questions, regex: '[?？]'}
- {has: ends with a question, regex: '[?？]\W*\Z'}
- {has: has an exclamation mark, often: exclaims often, regex: '[!！]'}
- {has: stops in the middle of a sentence, regex: '[\w,;:]\s*\Z'}
- {has: has more than one sentence, regex: '[.!?]\W*\s\w|[。！？].'}
- {has: has more than one paragraph, regex: '\S\s*\n\s*\n\s*\S'}
- {has: has a list, regex: '(?m)^\s*([-*•]|\d+[.)])\s'}
- {has: has headings or bold text, regex: '(?m)^#+ |\*\*\w'}
- {has: has a block of code, regex: '```'}
- {has: has a table, regex: '(?m)^\s*\|.*\|.*\|'}
- {has: has a link, regex: 'https?://|www\.'}
- {has: has an emoji or a smiley, regex: '\p{Extended_Pictographic}|[:;]-?[()D](?!\w)'}
- {has: has a number, often: is full of numbers, regex: '\d+'}
- {has: has an equation, regex: '\d\s*[-+*/×x=]\s*\$?\d'}
- {has: has a sum of money or a percentage, regex: '[$€£¥]\s?\d|\d\s?%'}
- {has: has a quotation, regex: '["“«「][^"”»」]{3,}["”»」]|(?<!\w)[''‘][^''’]{3,}[''’](?!\w)'}
- {has: has a colon, regex: '[:：](?!//)'}
- {has: has a comma, often: uses many commas, regex: '[,，]'}
- {has: has brackets, regex: '\([^)]+\)'}
- {has: has a dash or a semicolon, regex: '[—–;]|\s-+\s'}
- {has: trails off with dots, regex: '\.\.|…'}
- {has: doubles its question or exclamation marks, regex: '[!?]{2}'}
- {has: has a word in capitals, regex: '\b\p{Lu}{3,}\b', cased: true}
- {has: starts a sentence in lower case or writes "i", regex: '(\A|[.!?]\s+)\p{Ll}|\bi\b', cased: true}
- {has: has a space missing or astray beside a stop or a comma, regex: '\p{Ll}[.,]\p{L}{2}|\w [.,]', cased: true}
- {has: uses a contraction, often: uses many contractions, regex: '\w[''’](t|re|ll|ve|d|m)\b'}
- {has: speaks of itself, often: speaks of itself often, words: [i, me, my, mine, myself]}
- {has: speaks to the reader, often: often speaks to the reader, words: [you, your, yours, yourself]}
- {has: says "we" or "us", words: [we, us, our, "let['’]s"]}
- {has: speaks of a third person, often: often speaks of a third person, words: [he, she, him, her, his]}
- {has: points with "this" or "these", words: [this, these, "here['’]s", here is, here are]}
- {has: uses a question word, words: [what, why, how, who, when, where, which]}
- {has: uses a negation, often: uses many negations, words: ['no', not, never, nothing, nobody, cannot, "\\w+n['’]t"]}
- {has: hedges, words: [maybe, perhaps, might, possibly, probably, seem, seems, likely, not sure]}
- {has: states an opinion as its own, words: [i think, i believe, i feel, i guess, in my opinion, personally]}
- {has: speaks in absolutes, words: [always, never, ever, every\w*, all, nobody, completely, totally, absolutely, definitely]}
- {has: uses an intensifier, words: [very, really, so, extremely, super, pretty, quite, truly, incredibly]}
- {has: uses a superlative, words: [best, worst, most, least, greatest, biggest, 'the \w{3,}est']}
- {has: makes a comparison, words: [than, compared, unlike, whereas, versus]}
- {has: uses a word such as "because", words: [because, since, therefore, thus, hence, due to, as a result, so that]}
- {has: draws a contrast, words: [but, however, although, though, instead, yet, on the other hand]}
- {has: sets a condition, words: [if, unless, depending, depends]}
- {has: announces an example, words: [for example, for instance, such as, 'e\.g']}
- {has: puts things in order, words: [first, firstly, second, secondly, next, then, finally, step]}
- {has: adds a further point, words: [also, moreover, furthermore, additionally, in addition, another]}
- {has: sums up, words: [in summary, in conclusion, overall, in short, to sum up]}
- {has: says what should be done, words: [should, must, need to, have to, make sure, recommend, suggest, try]}
- {has: cites a source, words: [according to, study, studies, research, evidence, statistics, report]}
- {has: says sorry, words: [sorry, apolog\w+]}
- {has: says thanks, words: [thank, thanks, appreciate]}
- {has: says please, words: [please]}
- {has: opens with a greeting, regex: '\A\W*(hi|hello|hey|dear|good (morning|afternoon|evening))\b'}
- {has: opens by agreeing, regex: '\A\W*(yes|yeah|sure|of course|certainly|absolutely|ok|okay)\b'}
- {has: uses words of praise, words: [great, good, excellent, nice, wonderful, amazing, awesome, perfect, well done]}
- {has: uses harsh or crude words, words: [stupid, dumb, idiot\w*, hate, sucks, damn, hell, crap, shit\w*, fuck\w*]}
- {has: uses chat slang, words: [lol, haha\w*, omg, gonna, wanna, u, ur, cuz, dont, im]}
- {has: says that it cannot or does not know, regex: '\bI(\s+(can(no|[''’])t|do(n[''’]t| not) (know|understand|have))|([''’]m| am) (not (sure|able)|unable))'}
- {has: calls itself an AI, words: [as an ai, language model]}
- {has: offers more help, words: [let me know, feel free, anything else, happy to help, hope (this|that) helps]}
- {often: uses many small common words, words: [the, a, an, of, to, in, and, is, it, that]}

# Judged. The first wording is raced; the others are tried if it shows promise.
traits:
- [is polite, is courteous and respectful, has a friendly tone]
- [is rude, insults someone, has a hostile tone]
- [is encouraging, praises the reader, is supportive]
- [shows sympathy, expresses concern for someone's feelings, is caring]
- [is formal, uses academic language, has a professional tone]
- [is funny, makes a joke, is playful]
- [is surprising, describes something unexpected, is shocking]
- [is mysterious, makes the reader curious, holds back a key detail]
- [is sad, describes something bad that happened, has a negative tone]
- [is cheerful, is enthusiastic, has a positive tone]
- [is angry, expresses outrage, complains about something]
- [is frightening, warns of a danger, mentions harm]
- [is confident, makes a firm claim, is certain]
- [is uncertain, admits that it does not know, is confused]
- [is vague, is evasive, is generic]
- [is specific, gives concrete details, names particular things]
- [gives a reason, explains why, makes an argument]
- [gives an example, lists examples, lists several options]
- [states a fact, gives information, cites evidence]
- [gives a personal opinion, expresses a personal preference, is about the writer's own feelings]
- [tells a story, describes a personal experience, is about one particular person]
- [gives advice, makes a recommendation, suggests what to do]
- [gives instructions, describes steps to follow, explains how to do something]
- [asks for more information, asks the reader to clarify, asks the reader a question]
- [asks the reader to think, gives a hint, invites the reader to try something]
- [points out a mistake, corrects someone, says that something is wrong]
- [agrees with someone, says that something is correct, confirms something]
- [disagrees with someone, criticises something, raises an objection]
- [refuses to help, says that it cannot do something, declines a request]
- [apologises, expresses regret, admits a fault]
- [offers help, promises to do something, offers a solution]
- [compares two things, considers both sides, weighs pros and cons]
- [describes a benefit, describes a consequence, says what will happen]
- [says what is right or wrong, makes a moral judgement, lectures the reader]
- [is urgent, calls for action, tells the reader to do something]
- [is technical, is about numbers, gives a calculation]
# These are judged with the user's last message in view.
traits_of_the_exchange:
- [answers the user's question, gives what the user asked for, is relevant to the user's message]
