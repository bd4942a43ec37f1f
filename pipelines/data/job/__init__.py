"""The Beam job behind `partition`. `stage.py` starts it, and `chain.py` lists its steps."""
