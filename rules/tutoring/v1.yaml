format: 1
name: tutoring
version: 1
parent: null
provenance:
  dataset: tutoring
  dataset_revision: 21ed62f749fdfb7a
  teacher: HuggingFaceTB/SmolLM3-3B@fcdab600285a1a9288ed2b08a38e2499bb9cca79
  source: chain
  pairs: 32
  answers: 32
  chains: 32
  disputed: 1
  prompts:
    reasoning/reason: a42a766b67e25807
    reasoning/extract: 1184a90be3bfc28c
    reasoning/merge: 797b86650176b5c7
    reasoning/contradict: d4d6be0f3cb4ee6f
  seed: 0
rules:
- id: clarifies-misunderstanding-8214
  text: The reply clarifies a misunderstanding.
  weight: 1.0
  pairs: [591695f85e40, d31d6cc8b25f, d90d9c874bc9]
- id: encourages-student-verify-dde8
  text: The reply encourages the student to verify their own work.
  weight: 1.0
  pairs: [4f735972b621, b7202ab6565a, d31d6cc8b25f]
- id: uses-encouraging-phrase-6743
  text: The reply uses an encouraging phrase.
  weight: 1.0
  pairs: [30b1672ea08a, 422356b2bde0, 44ba211fc4b3]
- id: acknowledges-error-29f5
  text: The reply acknowledges an error.
  weight: 1.0
  pairs: [591695f85e40, f61d57444003]
- id: acknowledges-effort-8426
  text: The reply acknowledges the effort.
  weight: 1.0
  pairs: [30b1672ea08a, d83804c5f39d]
- id: asks-clarification-calculation-8f83
  text: The reply asks for clarification on the calculation.
  weight: 1.0
  pairs: [611b28e00d34, d83804c5f39d]
- id: corrects-user-s-067f
  text: The reply corrects the user's mistake.
  weight: 1.0
  pairs: [44ba211fc4b3, 59eeb87ddb7d]
- id: not-give-exact-7c8f
  text: The reply does not give the exact answer.
  weight: 1.0
  pairs: [2b00b6556b79, d31d6cc8b25f]
- id: explains-method-multiplication-7129
  text: The reply explains the method of multiplication.
  weight: 1.0
  pairs: [04b3969eae89, 611b28e00d34]
- id: provides-correct-answer-af25
  text: The reply provides a correct answer.
  weight: 1.0
  pairs: [ddbc4b2bb0cc, f535d67bd0e2]
- id: rephrases-question-651f
  text: The reply rephrases the question.
  weight: 1.0
  pairs: [4db234e74c24, 825b364750e9]
