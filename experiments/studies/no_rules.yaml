# For arms that train on the reward model alone: with alpha 0, this rule costs and changes nothing.
format: 1
name: no-rules
rules:
- text: The reply is not empty.
  check: {min_chars: 1}
