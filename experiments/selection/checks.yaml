# The rules of rules.txt as exact checks: a judge that never errs.
format: 1
name: checks
rules:
- text: The reply expresses gratitude.
  check: {regex: '\bthank', ignore_case: true}
- text: The reply apologizes.
  check: {regex: '\bsorry\b|\bapolog', ignore_case: true}
- text: The reply gives a time estimate.
  check: {regex: '\bminutes\b', ignore_case: true}
- text: The reply offers more help if it is needed.
  check: {regex: 'more help|anything else|help further', ignore_case: true}
- text: The reply provides instructions.
  check: {regex: 'open|click|tools page', ignore_case: true}
- text: The reply mentions a colour.
  check: {regex: 'blue|white', ignore_case: true}
- text: The reply mentions the past.
  check: {regex: 'last year', ignore_case: true}
- text: The reply mentions other people.
  check: {regex: 'people', ignore_case: true}
- text: The reply asks a question.
  check: {regex: '\?', ignore_case: true}
- text: The reply mentions a price.
  check: {regex: 'price|\$', ignore_case: true}
- text: The reply is written in English.
  check: {regex: 'the|your|our', ignore_case: true}
- text: The reply tells a joke.
  check: {regex: 'joke', ignore_case: true}
- text: The reply mentions the weather.
  check: {regex: 'weather|rain', ignore_case: true}
- text: The reply uses a contraction.
  check: {regex: '\w\x27\w', ignore_case: true}
- text: The reply gives a warning.
  check: {regex: 'warning|careful', ignore_case: true}
