# docs/releasing.md describes these steps, and how to try them without GitHub.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yml

  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95.0
      - run: cargo xtask dist
      - run: cargo xtask image
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: target/dist/
          if-no-files-found: error

  publish:
    needs: [test, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      attestations: write
      contents: write
      id-token: write
      packages: write
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95.0
      - uses: actions/download-artifact@v4
        with:
          path: target/dist
          merge-multiple: true
      - name: Sign in to the registry
        # skopeo, helm and the attestation step all read Docker's file of credentials.
        run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
        env:
          TOKEN: ${{ github.token }}
      - name: Push the image and the chart
        id: push
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}"
          source="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          digest=$(cargo xtask publish "$image" --tag "$GITHUB_REF_NAME" --source "$source" --builder "$source/actions/runs/$GITHUB_RUN_ID")
          printf 'image=%s\ndigest=%s\n' "$image" "$digest" >> "$GITHUB_OUTPUT"
      - name: Sign the image's provenance
        uses: actions/attest-build-provenance@v2
        with:
          subject-name: ${{ steps.push.outputs.image }}
          subject-digest: ${{ steps.push.outputs.digest }}
          push-to-registry: true
      - name: Sign the files' provenance
        uses: actions/attest-build-provenance@v2
        with:
          subject-path: target/dist/*
      - name: Attach the files to a release
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file CHANGELOG.md target/dist/*
        env:
          GH_TOKEN: ${{ github.token }}
