# The README's two commands, as a newcomer would run them.
name: readme
on: [push, pull_request]
permissions:
  contents: read
jobs:
  readme:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: scripts/macbench run
      - run: scripts/test
      - if: always()
        run: scripts/macbench doctor --json
