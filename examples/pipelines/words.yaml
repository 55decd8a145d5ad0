# Two inputs, referenced by id, concatenated and deduplicated.
nodes:
- id: fruit
  from_arrays:
    columns:
    - {name: word, strings: [apple, olive, plum, tomato]}
- id: vegetables
  from_arrays:
    columns:
    - {name: word, strings: [leek, olive, tomato, yam]}
- concatenate: {}
  inputs: [fruit, vegetables]
- unique: {}
