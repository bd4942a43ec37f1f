"""From users' files to a federated dataset, through Beam. Never imports TFF."""
