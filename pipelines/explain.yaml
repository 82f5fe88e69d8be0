# The defaults of `autorule explain`. Your own config and flags go on top.
format: 2

data:
  test_share: 0.2
  max_test: 1000

extract:  # Only where a teacher is named.
  pairs: 128

select:
  discover: true
  max_rules: 20

on_cpu:
  judge:  # It agrees with people as well as larger ones do, at a third of the cost.
    model: cross-encoder/nli-deberta-v3-xsmall
