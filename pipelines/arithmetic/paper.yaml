# The arithmetic model at the paper's size, 30M parameters. The default learns the same rules.
#   autorule arithmetic train --config arithmetic/paper.yaml --out runs/arithmetic-30m
format: 1
hidden_size: 512
intermediate_size: 1792
layers: 8
heads: 8
learning_rate: 5e-4
