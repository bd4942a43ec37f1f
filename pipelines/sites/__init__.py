"""All code for real sites. See docs/sites.md.

- Where `train` runs: `real_sites`, `session` and `agreement`.
- At a site: `agent`, `open_run` and `site_rows`.
- Between them: `provision`, `kits` and `flare`, or else a `job` for a running FLARE.
- For any command that is given a kit or a site's state: `paths`.
"""
