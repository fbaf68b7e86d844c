- id: tunefork-check
  name: tunefork check
  description: Find monitored names that Lightning code never logs.
  language: python
  entry: tunefork check
  # Renaming a metric in one file breaks monitors in files that did not change.
  args: ["."]
  pass_filenames: false
  files: \.(py|ipynb|ya?ml)$
