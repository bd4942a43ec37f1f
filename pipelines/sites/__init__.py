"""All code for real sites. See docs/sites.md.

- Where `train` runs: `connection`, `real_sites`, `session` and `agreement`.
- At a site: `agent`, `open_run`, `site_rows` and `run_copy`.
- Between them: `provision`, `kits` and `flare`, or else a `job` for a running FLARE.
"""
