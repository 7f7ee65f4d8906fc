format: 1
priority:
- second
- first
