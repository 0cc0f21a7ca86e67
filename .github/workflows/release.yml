# Builds the wheels, runs each on its own platform with no compiler, and attaches them to the tag's release.
name: release
on:
  push:
    tags: ["v*"]
  workflow_dispatch:
permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: pip install --constraint constraints.txt build wheel ziglang
      - run: .ci/wheels dist
      - uses: actions/upload-artifact@v4
        with: {name: wheels, path: dist}

  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    defaults:
      run: {shell: bash}
    env:
      CC: no-compiler
    steps:
      - uses: actions/checkout@v4
        with: {sparse-checkout: .ci}
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - uses: actions/download-artifact@v4
        with: {name: wheels, path: dist}
      # The first command picks this platform's wheel, and the second brings what that file needs.
      - run: pip download --no-index --no-deps --find-links dist --dest own fxquant
      - run: pip install own/*.whl
      - run: python .ci/installed_job.py "$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"

  release:
    needs: test
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with: {name: wheels, path: dist}
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
