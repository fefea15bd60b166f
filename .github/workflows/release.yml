name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: write
jobs:
  release:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup update stable
      - run: packaging/build
      - name: Check that the tag names this version
        run: test -e "target/packages/nodeagent_${GITHUB_REF_NAME#v}_amd64.deb"
      - name: Draft the release
        run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes target/packages/*
        env:
          GH_TOKEN: ${{ github.token }}
