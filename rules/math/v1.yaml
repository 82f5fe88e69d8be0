format: 1
name: math
version: 1
parent: null
provenance:
  note: Model-written rules for worked answers, not extracted from data and not audited.
rules:
- id: calculations-correct
  text: Every calculation and unit conversion in the reply is correct.
  weight: 3.0
  check: {correct_calculations: true}
# A reply with no calculation passes the first rule, so alone it would teach a policy to hide them.
- id: shows-calculation
  text: The reply writes out a calculation and its result.
  weight: 1.0
  check: {regex: '\d[^=\n]{0,30}(?:[-+*/x×÷]|\\times|\\div)[^=\n]{0,30}\d[^=\n]{0,30}=\W{0,4}\d'}
- id: explains-steps
  text: The reply explains its steps.
  weight: 1.0
- id: states-final-answer
  text: The reply states a final answer.
  weight: 1.0
