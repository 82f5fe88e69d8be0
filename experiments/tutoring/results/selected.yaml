format: 1
name: tutoring
version: 2
parent: 69eccaa4fc3be2a3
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
selection:
  judge: cross-encoder/nli-MiniLM2-L6-H768@b95119ce93d3e065de6214e38cd4a97b0f2f2c6d
  judge_settings: acad33de57a615e9
  dataset: tutoring
  dataset_revision: 21ed62f749fdfb7a
  pairs: 180
  seed: 0
  positions: [0.010442110569149874, 0.29443049608537886]
  strict: true
  suggested_alpha: 3.1
  dropped:
  - id: clarifies-misunderstanding-8214
    text: The reply clarifies a misunderstanding.
    reason: redundant
    detail: it adds too little to the kept rules; it correlates at 0.65 with acknowledges-error-29f5
  - id: encourages-student-verify-dde8
    text: The reply encourages the student to verify their own work.
    reason: no better than chance
    detail: agreement 50% (14% to 94%) on 8 pairs; corrected p = 0.93
  - id: acknowledges-effort-8426
    text: The reply acknowledges the effort.
    reason: redundant
    detail: it adds too little to the kept rules; it correlates at 0.27 with uses-encouraging-phrase-6743
  - id: corrects-user-s-067f
    text: The reply corrects the user's mistake.
    reason: no better than chance
    detail: agreement 40% (11% to 81%) on 10 pairs; corrected p = 0.92
  - id: not-give-exact-7c8f
    text: The reply does not give the exact answer.
    reason: redundant
    detail: it adds too little to the kept rules; it correlates at 0.59 with acknowledges-error-29f5
  - id: explains-method-multiplication-7129
    text: The reply explains the method of multiplication.
    reason: no better than chance
    detail: agreement 26% (13% to 46%) on 50 pairs; corrected p = 1.00
  - id: provides-correct-answer-af25
    text: The reply provides a correct answer.
    reason: no better than chance
    detail: agreement 46% (22% to 73%) on 26 pairs; corrected p = 1.00
  - id: rephrases-question-651f
    text: The reply rephrases the question.
    reason: no better than chance
    detail: agreement 72% (56% to 84%) on 102 pairs; corrected p = 0.17
rules:
- id: asks-clarification-calculation-8f83
  text: The reply asks for clarification on the calculation.
  weight: 1.0
  threshold: 0.55
  pass_rate: 0.381
  pairs: [611b28e00d34, d83804c5f39d]
- id: acknowledges-error-29f5
  text: The reply acknowledges an error.
  weight: 1.0
  threshold: 0.1
  pass_rate: 0.781
  pairs: [591695f85e40, f61d57444003]
- id: uses-encouraging-phrase-6743
  text: The reply uses an encouraging phrase.
  weight: 1.0
  threshold: 0.2
  pass_rate: 0.436
  pairs: [30b1672ea08a, 422356b2bde0, 44ba211fc4b3]
