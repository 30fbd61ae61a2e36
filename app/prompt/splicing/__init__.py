"""Make a conversation's next prompt out of its last one, by rendering only the end. Begin at `splice.py`."""
