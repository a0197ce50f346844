# A tag such as v0.1.0 publishes the image and the chart to the repository's own registry, and the wheel
# and install.yaml as a GitHub release.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yml

  publish:
    needs: test
    runs-on: ubuntu-latest
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - uses: azure/setup-helm@v5
      - uses: docker/setup-qemu-action@v4
      - uses: docker/setup-buildx-action@v4
      - uses: docker/login-action@v4
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}

      - name: Name the release
        run: |
          echo "VERSION=${GITHUB_REF_NAME#v}" >> "$GITHUB_ENV"
          echo "IMAGE=ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_ENV"
      - name: Build the wheel, and check that its version is the tag's
        run: |
          pipx run build
          test -f "dist/podfold-$VERSION-py3-none-any.whl"
      - name: Point the chart and install.yaml at the published image
        run: |
          sed -i "s|repository: podfold$|repository: $IMAGE|" charts/podfold/values.yaml
          make generate
          cp manifests/install.yaml dist/
          helm package charts/podfold --destination dist

      - uses: docker/build-push-action@v7
        with:
          context: .
          platforms: linux/amd64,linux/arm64
          tags: ${{ env.IMAGE }}:${{ env.VERSION }}
          labels: org.opencontainers.image.source=${{ github.server_url }}/${{ github.repository }}
          push: true
      - run: helm push "dist/podfold-$VERSION.tgz" "oci://$IMAGE/charts"
      - run: gh release create "$GITHUB_REF_NAME" dist/* --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
