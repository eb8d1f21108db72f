# Retunes what is missing or stale on an MI355X, and opens a pull request with the rows that changed.
name: regen

on:
  workflow_dispatch:
  schedule:
    - cron: "0 3 * * 1"

permissions:
  contents: read

concurrency: regen

env:
  JOB: configs/jobs/mi355x.toml
  TABLES: configs/tuned/gfx950

jobs:
  tune:
    # The repository variable names one of AMD's containers with aiter in it: the one that you serve with.
    if: vars.ROCM_IMAGE != ''
    runs-on: [self-hosted, mi355x]
    timeout-minutes: 330
    container:
      image: ${{ vars.ROCM_IMAGE }}
      options: --device /dev/kfd --device /dev/dri --group-add video --ipc host
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Keep the old tables
        run: mkdir -p "$TABLES" && cp -r "$TABLES" "$RUNNER_TEMP/before"
      - run: make regen JOB="$JOB"
      - name: Check the tables and describe the change
        run: |
          .venv/bin/aiter-tuner check "$TABLES"
          mkdir -p out/tables
          .venv/bin/aiter-tuner diff "$RUNNER_TEMP/before" "$TABLES" --markdown > out/changes.md
          .venv/bin/aiter-tuner report "$TABLES" --out out/report.html
          cp -r "$TABLES/." out/tables
      - uses: actions/upload-artifact@v4
        with:
          name: tables
          path: |
            out
            !out/tables/state
            !out/tables/deploy

  propose:
    needs: tune
    runs-on: ubuntu-latest
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: tables
          path: out
      - name: Open a pull request if anything changed
        env:
          GH_TOKEN: ${{ github.token }}
          BRANCH: regen-${{ github.run_id }}-${{ github.run_attempt }}
        run: |
          mkdir -p "$TABLES" && cp -r out/tables/. "$TABLES"
          git add "$TABLES"
          if git diff --cached --quiet; then exit 0; fi
          git switch -c "$BRANCH"
          git -c user.name=github-actions -c user.email=github-actions@users.noreply.github.com \
            commit -m "Regenerate the gfx950 tables"
          git push origin "$BRANCH"
          gh pr create --head "$BRANCH" --title "Regenerate the gfx950 tables" --body-file out/changes.md
