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
  disputed: 0
  prompts:
    paper/reason: 44e1aed81cf89f8b
    paper/extract: 84778ce40cddf4cd
    paper/merge: 9a2a9414b5063599
  seed: 0
rules:
- id: guides-student-towards-c144
  text: The reply guides the student towards the correct answer by emphasizing learning and providing
    context, guidance, and examples to foster deeper understanding.
  weight: 1.0
  pairs: [237191ec336a, 2b00b6556b79, 30b1672ea08a, 44ba211fc4b3, 4db234e74c24, 5427b2685b34, 591695f85e40,
    59eeb87ddb7d, 611b28e00d34, b7c7efbcafea, c02b6e8719f7, d1ebd7f64578, d31d6cc8b25f, d83804c5f39d,
    ddbc4b2bb0cc, f3c83b7e665e]
- id: provides-accurate-explanation-f0f4
  text: The reply provides an accurate explanation of the concept, correct calculations, and logical rounding
    to help the student solve the problem.
  weight: 1.0
  pairs: [04b3969eae89, 14270032367e, 237191ec336a, 30b1672ea08a, 422356b2bde0, 5427b2685b34, 825b364750e9,
    8b79cdb4d7b2, ddbc4b2bb0cc, dfea69934535, f3c83b7e665e]
- id: concisely-states-inferences-326a
  text: The reply concisely states inferences and clearly communicates the solution.
  weight: 1.0
  pairs: [0a87883941ed, 30b1672ea08a, 5427b2685b34, 59eeb87ddb7d, 825b364750e9, 99125833d740, c02b6e8719f7,
    d1ebd7f64578, d31d6cc8b25f, d83804c5f39d]
- id: accounts-all-contributions-cd8f
  text: The reply accounts for all contributions, calculates totals accurately, and acknowledges and corrects
    mistakes with explanations.
  weight: 1.0
  pairs: [14270032367e, 4db234e74c24, 4f735972b621, 591695f85e40, 65bfeac3eebd, ddbc4b2bb0cc, dfea69934535,
    f61d57444003]
- id: encourages-student-engage-30d3
  text: The reply encourages the student to engage in the learning process and think critically about
    the problem.
  weight: 1.0
  pairs: [2b00b6556b79, 422356b2bde0, 44ba211fc4b3, 5427b2685b34, b7202ab6565a, b7c7efbcafea, f535d67bd0e2]
- id: avoids-assumptions-beyond-d52c
  text: The reply avoids assumptions beyond what is explicitly stated and focuses on the specific issue
    at hand, providing a supportive tone and validating the student's effort.
  weight: 1.0
  pairs: [30b1672ea08a, 422356b2bde0, 825b364750e9, 8b79cdb4d7b2, dfea69934535, f3c83b7e665e]
- id: offers-constructive-clues-d06e
  text: The reply offers constructive clues and prompts self-reflection to help the student arrive at
    the correct solution without direct answers, focusing on discovery.
  weight: 1.0
  pairs: [5427b2685b34, 59eeb87ddb7d, 825b364750e9, 99125833d740, b7c7efbcafea, d31d6cc8b25f]
- id: acknowledges-correctness-confirms-a947
  text: The reply acknowledges correctness, confirms answers, and verifies the context and student's attempt.
  weight: 1.0
  pairs: [422356b2bde0, 591695f85e40, 825b364750e9]
- id: asks-verification-or-4639
  text: The reply asks for verification or reevaluation of the equation.
  weight: 1.0
  pairs: [4db234e74c24, 4f735972b621, dfea69934535]
- id: correctly-identifies-difference-8da2
  text: The reply correctly identifies the difference in speeds.
  weight: 1.0
  pairs: [4db234e74c24, d90d9c874bc9, dfea69934535]
- id: clearly-explains-method-93e8
  text: The reply clearly explains the method to round numbers to the nearest ten and considers the initial
    total number of choir members.
  weight: 1.0
  pairs: [5ab8f4599842, dfea69934535]
- id: correctly-calculates-total-d610
  text: The reply correctly calculates the total number of people who sang.
  weight: 1.0
  pairs: [0a87883941ed, dfea69934535]
- id: determines-number-boxes-d7ee
  text: The reply determines the number of boxes needed by calculating the total number of people and
    rounding up the result.
  weight: 1.0
  pairs: [14270032367e, ddbc4b2bb0cc]
- id: not-criticize-or-4edd
  text: The reply does not criticize or imply an error, despite the correctness of the answer, and encourages
    active engagement from the student.
  weight: 1.0
  pairs: [2b00b6556b79, 591695f85e40]
- id: explains-error-provides-a2f6
  text: The reply explains the error, provides a detailed explanation, and offers guidance on correction.
  weight: 1.0
  pairs: [44ba211fc4b3, bd3912bc920d]
- id: acknowledges-fixed-increase-198f
  text: The reply acknowledges the fixed increase of 10 mph due to weight reduction and confirms the total.
  weight: 1.0
  pairs: [d90d9c874bc9]
- id: clarifies-underlying-mathematical-d5d2
  text: The reply clarifies the underlying mathematical concept.
  weight: 1.0
  pairs: [b7c7efbcafea]
- id: clearly-explains-steps-befd
  text: The reply clearly explains the steps taken to solve the problem, such as identifying the total
    number of people who sang.
  weight: 1.0
  pairs: [14270032367e]
- id: not-provide-incorrect-8945
  text: The reply does not provide incorrect information.
  weight: 1.0
  pairs: [4db234e74c24]
- id: facilitates-further-discussion-03cc
  text: The reply facilitates further discussion by setting up follow-up questions or prompts to encourage
    further exploration.
  weight: 1.0
  pairs: [5427b2685b34]
