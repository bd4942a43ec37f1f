"""All code for real sites. See docs/sites.md and docs/operating.md.

- Where `train` runs: `real_sites`, `session`, `agreement` and `validation`.
- At a site: `site`, `agent`, `open_run`, `site_rows` and `message_log`.
- Between them: `coordinator`, `flare` and `transport`, or else a `job` for a running FLARE.
- For operators: `provision`, `status`, `audit` and `withdrawal`.
- For any command that is given a kit or a site's state: `kits` and `paths`.
"""
