format: 1
name: helpdesk
version: 1
parent: null
provenance:
  dataset: helpdesk
  dataset_revision: a5e7bfe49863b307
  teacher: HuggingFaceTB/SmolLM2-1.7B-Instruct@31b70e2e869a7173562077fd711b654946d38674
  source: explanation
  pairs: 64
  prompts:
    small/reason: 95b5cbb81088d448
    small/extract: 74b9b59c975d8134
    small/merge: b88eba203d7e5b29
  seed: 0
rules:
- id: apologizes-931e
  text: The reply apologizes.
  weight: 1.0
  pairs: [0f296b18692c, 12b872b6ad04, 1640704d655b, 24dc15d277b8, 334a2dd50b8e, 373b9b7235cc, 4150b304576c,
    467c90271053, 5071c71847a1, 6330d4cfbb32, 6819f6e18cdc, 6b0aec8dc3b4, 6cc983190e53, 77078172e15e,
    79fa25c90390, 7ea0656e1cb7, c3406798c64a, c3825bd9d510, c82929d6b03e, dfaa1ba543c2, e427473a6009,
    f4323bf9518a, f72b18134cf0]
- id: expresses-gratitude-3575
  text: The reply expresses gratitude.
  weight: 1.0
  pairs: [1640704d655b, 1fe0f43409e6, 2de86f5b5e9e, 3046fe91375a, 32a189ca7be8, 4150b304576c, 48b7326f3ffe,
    7f1ffc3b6afa, 8c5d4b3c36e5, b04b743d07a7, ba2875efef50, cd1845981851, dc40aec8c325, f4323bf9518a]
- id: offers-assistance-528c
  text: The reply offers assistance.
  weight: 1.0
  pairs: [0402bc0c64a6, 1014a1aec3e5, 4150b304576c, '522660791751', 5863fe5f829e, a004797a6f35, cbac1f6b94b3,
    dc40aec8c325]
- id: gives-time-estimate-668d
  text: The reply gives a time estimate.
  weight: 1.0
  pairs: [2b0a8216c2b8, 3e652ee913e1, a423385748b2, c7837a922b64, c8098ffc5210, e7e4ce39ac2a, f8df2f659448]
- id: provides-instructions-eabb
  text: The reply provides instructions.
  weight: 1.0
  pairs: [0859eef6260f, 2052c09dd00c, 37eb588ffc5d, a84ee16500ac, c03abd1afb5c, cbac1f6b94b3, dfaa1ba543c2]
- id: offers-help-acf2
  text: The reply offers help.
  weight: 1.0
  pairs: [72148712a362, 87474880f9ee, 8c5d4b3c36e5, ec58ce34b6db, ed0a492b7267]
