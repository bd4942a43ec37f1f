"""The Beam job behind `partition`. Start reading at `stage.py`."""
