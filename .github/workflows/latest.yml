# Runs CI without constraints.txt, to detect a dependency's release that breaks `pip install .`.
name: Latest releases

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yml
    with:
      latest: true
