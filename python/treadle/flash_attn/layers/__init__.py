"""The counterpart of `flash_attn.layers`."""
