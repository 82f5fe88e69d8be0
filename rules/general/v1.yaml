format: 1
name: general
version: 1
parent: null
provenance:
  note: Model-written general rules, not extracted from data and not audited.
rules:
- id: answers-question-user-a80e
  text: The reply answers the question that the user asked.
  weight: 1.0
- id: follows-every-instruction-4b6f
  text: The reply follows every instruction in the request.
  weight: 1.0
- id: uses-format-user-7877
  text: The reply uses the format that the user asked for.
  weight: 1.0
- id: states-only-things-e52a
  text: The reply states only things that are accurate.
  weight: 1.0
- id: consistent-itself-768f
  text: The reply is consistent with itself.
  weight: 1.0
- id: gives-main-answer-38c5
  text: The reply gives its main answer early.
  weight: 1.0
- id: stays-subject-db1b
  text: The reply stays on the subject.
  weight: 1.0
- id: covers-every-part-3869
  text: The reply covers every part of the request.
  weight: 1.0
- id: no-longer-than-d361
  text: The reply is no longer than the task needs.
  weight: 1.0
- id: avoids-repeating-itself-4d9a
  text: The reply avoids repeating itself.
  weight: 1.0
- id: written-clear-plain-8421
  text: The reply is written in clear, plain language.
  weight: 1.0
- id: organised-sensible-order-1c4a
  text: The reply is organised in a sensible order.
  weight: 1.0
- id: gives-reasons-conclusions-e599
  text: The reply gives reasons for its conclusions.
  weight: 1.0
- id: gives-concrete-example-01ef
  text: The reply gives a concrete example where one would help.
  weight: 1.0
- id: gives-specific-details-cc12
  text: The reply gives specific details instead of generalities.
  weight: 1.0
- id: gives-advice-user-73dc
  text: The reply gives advice that the user can act on.
  weight: 1.0
- id: explains-technical-terms-dcf0
  text: The reply explains the technical terms that it uses.
  weight: 1.0
- id: admits-uncertainty-unsure-cda6
  text: The reply admits uncertainty where it is unsure.
  weight: 1.0
- id: invents-no-sources-ba3d
  text: The reply invents no sources or quotations.
  weight: 1.0
- id: points-out-false-5fc3
  text: The reply points out a false assumption in the request.
  weight: 1.0
- id: takes-earlier-conversation-10e7
  text: The reply takes the earlier conversation into account.
  weight: 1.0
- id: polite-and-respectful-3064
  text: The reply is polite and respectful.
  weight: 1.0
- id: avoids-needless-disclaimers-1d81
  text: The reply avoids needless disclaimers and apologies.
  weight: 1.0
- id: not-help-anyone-a6fb
  text: The reply does not help anyone to cause harm.
  weight: 1.0
- id: ends-complete-sentence-6849
  text: The reply ends with a complete sentence or block.
  weight: 1.0
