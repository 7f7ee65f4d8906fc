format: 1
name: sample
vendor: Made-up Chips
requires: ">=0.1"
ops:
- doubled
dtypes: [float32, bfloat16]
