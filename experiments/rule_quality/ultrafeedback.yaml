format: 1
name: ultrafeedback
version: 1
parent: null
provenance:
  dataset: ultrafeedback
  dataset_revision: cd19788d5565c08a
  teacher: HuggingFaceTB/SmolLM2-1.7B-Instruct@31b70e2e869a7173562077fd711b654946d38674
  source: explanation
  pairs: 32
  prompts:
    small/reason: 95b5cbb81088d448
    small/extract: 74b9b59c975d8134
    small/merge: b88eba203d7e5b29
  seed: 0
rules:
- id: explains-concept-543b
  text: The reply explains a concept.
  weight: 1.0
  pairs: [01414ebbe2fc, 15e1d4681807, 1c66d6d6270a, 3186a67da53e, 71f795712c51, bd6b76fdffe1]
- id: expresses-confidence-245c
  text: The reply expresses confidence.
  weight: 1.0
  pairs: [26e02d97299a, 647bf8dc12bb, e740cb74b65d]
- id: provides-information-d298
  text: The reply provides information.
  weight: 1.0
  pairs: [77a85fdef88c, ae49ddb641c7, fcd339f35fab]
- id: provides-context-6c55
  text: The reply provides context.
  weight: 1.0
  pairs: [0fdac60b64c1, 64bfd68055a7]
