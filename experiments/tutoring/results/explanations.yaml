format: 1
name: tutoring
version: 1
parent: null
provenance:
  dataset: tutoring
  dataset_revision: 21ed62f749fdfb7a
  teacher: HuggingFaceTB/SmolLM3-3B@fcdab600285a1a9288ed2b08a38e2499bb9cca79
  source: explanation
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
- id: concise-485e
  text: The reply is concise.
  weight: 1.0
  pairs: [44ba211fc4b3, 825b364750e9, 8b79cdb4d7b2]
- id: rephrases-question-651f
  text: The reply rephrases the question.
  weight: 1.0
  pairs: [4db234e74c24, 825b364750e9, f535d67bd0e2]
- id: explains-method-b407
  text: The reply explains the method.
  weight: 1.0
  pairs: [04b3969eae89, b7c7efbcafea]
- id: identifies-and-corrects-f7f4
  text: The reply identifies and corrects the error.
  weight: 1.0
  pairs: [bd3912bc920d, f61d57444003]
