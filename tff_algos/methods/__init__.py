"""The four methods at the heart of fedweave: DDOME, TAKFL, LSS and pFedMoE."""
