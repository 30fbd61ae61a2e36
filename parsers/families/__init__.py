"""One file of data for each model family."""

from parsers.families import hermes, plain, qwen_xml

# In the order of detection: a variant comes before the family whose fingerprint it shares.
BUILT_IN = (qwen_xml.QWEN_XML, hermes.HERMES, plain.THINK, plain.PLAIN)
