"""The run folder on disk: checkpoints, client states and the privacy ledger. It needs no TFF."""
